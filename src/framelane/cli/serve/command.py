"""The arguments of `framelane serve`."""

from pathlib import Path
from typing import Annotated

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
) -> None:
    """Serve a function or an ONNX model to other processes.

    They call it with framelane.Client(NAME).call(array). SIGTERM or Ctrl-C lets the running calls
    finish, and prints statistics.

    \b
    Examples:
      framelane serve flip numpy:flipud
      framelane serve detect model.onnx --max-batch 32
      framelane serve detect my_model:predict --device cuda
    """
    # Imported here, so that --help does not pay for them.
    from framelane.cli.serve import lifetime, onnx_model, python_function
    from framelane.serving.server.backends.choice import DEVICE_NAME
    from framelane.serving.server.server import Server

    if not DEVICE_NAME.fullmatch(device):
        raise typer.BadParameter(
            f'"{device}" is not cpu, cuda[:N] or opencl[:N]', param_hint="--device"
        )
    check_socket_address(name, "NAME")  # Before a model takes its time to load.

    if target.lower().endswith(".onnx"):
        model = onnx_model.OnnxModel(Path(target), device, batched=max_batch is not None)
        # ONNX Runtime takes host arrays, and moves them to its device itself.
        server = Server(name, model, max_batch=max_batch, workers=workers)
    else:
        function = python_function.load(target)
        server = Server(name, function, device=device, max_batch=max_batch, workers=workers)
    with server:
        lifetime.serve_until_stopped(server, f'Serving {target} as "{name}" on {device}.')
