"""The arguments of `framelane serve`."""

import contextlib
import functools
from pathlib import Path
from typing import Annotated, Any

import typer

from framelane.cli.arguments import check_socket_address


def serve(
    name: Annotated[
        str, typer.Argument(metavar="NAME", help="The name or socket path that clients call.")
    ],
    target: Annotated[
        str, typer.Argument(metavar="TARGET", help="module:function, or an .onnx file.")
    ],
    device: Annotated[
        str, typer.Option("--device", metavar="DEVICE", help="cpu, cuda[:N] or opencl[:N].")
    ] = "cpu",
    max_batch: Annotated[
        int | None,
        typer.Option(
            "--max-batch", metavar="N", min=1, help="Stack up to N calls along a new first axis."
        ),
    ] = None,
    workers: Annotated[
        int,
        typer.Option(
            "--workers", metavar="N", min=0, max=1024, help="Threads. 0 means one for each CPU."
        ),
    ] = 1,
    processes: Annotated[
        int | None,
        typer.Option(
            "--processes", metavar="N", min=1, max=1024, help="Run the model in N processes."
        ),
    ] = None,
    max_queue: Annotated[
        int | None,
        typer.Option("--max-queue", metavar="N", min=0, help="Refuse calls while N are waiting."),
    ] = None,
    grpc: Annotated[
        str | None, typer.Option("--grpc", metavar="HOST:PORT", help="Speak KServe v2 over gRPC.")
    ] = None,
    http: Annotated[
        str | None, typer.Option("--http", metavar="HOST:PORT", help="Speak KServe v2 over HTTP.")
    ] = None,
    tls_cert: Annotated[
        Path | None, typer.Option("--tls-cert", metavar="FILE", help="A PEM certificate for both.")
    ] = None,
    tls_key: Annotated[
        Path | None, typer.Option("--tls-key", metavar="FILE", help="Its private key.")
    ] = None,
    token_file: Annotated[
        Path | None,
        typer.Option(
            "--token-file", metavar="FILE", help="Remote callers' token. Default: $FRAMELANE_TOKEN."
        ),
    ] = None,
    insecure: Annotated[
        bool, typer.Option("--insecure", help="Listen beyond loopback without TLS or a token.")
    ] = False,
    max_request_mib: Annotated[
        int,
        typer.Option(
            "--max-request-mib", metavar="N", min=1, max=2047, help="The largest remote request."
        ),
    ] = 64,
) -> None:
    """Serve a function or an ONNX model to other processes.

    They call it with framelane.Client(NAME).call(array). SIGTERM or Ctrl-C lets the running calls
    finish, and prints statistics.

    \b
    Examples:
      framelane serve flip numpy:flipud
      framelane serve detect model.onnx --max-batch 32
      framelane serve detect my_model:predict --device cuda
      framelane serve detect model.onnx --processes 2 --grpc localhost:8001
    """
    # Imported here, so that --help does not pay for them.
    from framelane.cli.serve import lifetime, onnx_model, python_function, remote
    from framelane.serving.kserve.model import Model, Signature
    from framelane.serving.server.backends.choice import DEVICE_NAME
    from framelane.serving.server.server import Server

    if not DEVICE_NAME.fullmatch(device):
        raise typer.BadParameter(
            f'"{device}" is not cpu, cuda[:N] or opencl[:N]', param_hint="--device"
        )
    address = check_socket_address(name, "NAME")  # Before a model takes its time to load.
    endpoints = {}
    if grpc is not None or http is not None:
        access = remote.check_access(tls_cert, tls_key, token_file, insecure=insecure)
        for protocol, text in (("gRPC", grpc), ("HTTP", http)):
            if text is not None:
                endpoints[protocol] = remote.check_endpoint(text, f"--{protocol.lower()}", access)
        remote.check_extra()
    elif tls_cert or tls_key or token_file or insecure:
        raise typer.BadParameter("TLS, a token and --insecure are for --grpc and --http")

    signature = Signature()
    options: dict[str, Any]
    if target.lower().endswith(".onnx"):
        # ONNX Runtime takes host arrays, and moves them to its device itself.
        load = functools.partial(
            onnx_model.OnnxModel,
            Path(target),
            device,
            batched=max_batch is not None,
            processes=processes or 1,
        )
        if processes is None:
            options = {"fn": (model := load())}
            signature = model.signature
        else:
            options = {"setup": load}
            signature = onnx_model.read_signature(load) if endpoints else signature
    else:
        python_function.check(target)
        options = {"setup": functools.partial(python_function.load, target), "device": device}

    with contextlib.ExitStack() as stack:
        server = Server(
            name,
            max_batch=max_batch,
            workers=workers,
            processes=processes,
            max_queue=max_queue,
            **options,
        )
        stack.enter_context(server)
        announcement, drain = f'Serving {target} as "{name}" on {device}.', None
        if endpoints:
            from framelane.serving.kserve.listeners import Listeners
            from framelane.serving.kserve.service import Service

            service = Service(
                name,
                Model(Path(address.name).name, signature, max_batch),
                max_request_mib << 20,
                has_worker=lambda: processes is None or bool(server.stats().processes),
            )
            listeners = stack.enter_context(Listeners(service, access))
            drain = listeners.drain
            for protocol, endpoint in endpoints.items():
                announcement += f" {protocol} is at {listeners.listen(protocol, endpoint)}."
        lifetime.serve_until_stopped(server, announcement, drain)
