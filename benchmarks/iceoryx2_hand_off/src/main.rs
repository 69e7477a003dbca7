//! The ping-pong of ../../hand_off.c on iceoryx2, with the same arguments, steps and output.
//!
//! It is tuned: a payload of fixed size, the smallest queues, and ports that are not thread-safe.

use std::error::Error;
use std::hint::spin_loop;
use std::io::Write;
use std::time::{Duration, Instant};

use iceoryx2::port::update_connections::UpdateConnections;
use iceoryx2::prelude::*;

const STOP: u64 = 0;
const WARM_UP: u64 = 1000;
const MOST_SAMPLES: usize = 1 << 22;

type Outcome = Result<(), Box<dyn Error>>;

fn play<const WORDS: usize>(side: usize, seconds: f64) -> Outcome {
    let mut config = Config::default();
    let folder = std::env::var("FRAMELANE_DIR")?;
    let prefix = format!(
        "framelane_bench_{}_",
        folder.rsplit('/').next().unwrap_or("")
    );
    config.global.set_root_path(&Path::new(folder.as_bytes())?);
    config.global.prefix = FileName::new(prefix.as_bytes())?;
    let node = NodeBuilder::new()
        .config(&config)
        .signal_handling_mode(SignalHandlingMode::Disabled)
        .create::<ipc::Service>()?;
    let topic = |sender: usize| {
        node.service_builder(&ServiceName::new(["from0", "from1"][sender]).unwrap())
            .publish_subscribe::<[u64; WORDS]>()
            .max_publishers(1)
            .max_subscribers(1)
            .history_size(0)
            .subscriber_max_buffer_size(1)
            .enable_safe_overflow(true)
            .open_or_create()
    };
    let (outgoing, incoming) = (topic(side)?, topic(1 - side)?);
    let publisher = outgoing.publisher_builder().create()?;
    let subscriber = incoming.subscriber_builder().create()?;
    while outgoing.dynamic_config().number_of_subscribers() == 0 {
        std::thread::sleep(Duration::from_millis(1));
    }
    publisher.update_connections()?;

    // The next loan overlaps the peer's work.
    let mut draft = Some(publisher.loan_uninit()?);
    let mut send = |value: u64| {
        let mut sample = draft.take().unwrap();
        // Only the first word is written, and only that is read.
        unsafe {
            sample.payload_mut().as_mut_ptr().cast::<u64>().write(value);
            sample.assume_init().send().unwrap();
        }
        draft = Some(publisher.loan_uninit().unwrap());
    };
    let receive = || loop {
        match subscriber.receive().unwrap() {
            Some(sample) => return sample[0],
            None => spin_loop(),
        }
    };

    if side == 1 {
        loop {
            match receive() {
                STOP => return Ok(()),
                value => send(value),
            }
        }
    }
    let mut round_trip = |value: u64| {
        send(value);
        assert_eq!(receive(), value);
    };
    (1..=WARM_UP).for_each(&mut round_trip);
    let mut times = Vec::with_capacity(MOST_SAMPLES);
    let mut start = Instant::now();
    let end = start + Duration::from_secs_f64(seconds);
    while start < end && times.len() < MOST_SAMPLES {
        round_trip(times.len() as u64 + 1);
        let now = Instant::now();
        times.push(((now - start).as_nanos() as u64).to_ne_bytes());
        start = now;
    }
    send(STOP);
    // A frame is lost with its publisher, so this one stays until the last has been read.
    while outgoing.dynamic_config().number_of_subscribers() > 0 {
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(std::io::stdout().write_all(&times.concat())?)
}

fn main() -> Outcome {
    set_log_level(LogLevel::Error);
    let arguments: Vec<String> = std::env::args().collect();
    let (side, seconds) = (arguments[1].parse()?, arguments[3].parse()?);
    match arguments[2].parse::<usize>()? {
        64 => play::<8>(side, seconds),
        6_220_800 => play::<777_600>(side, seconds),
        size => Err(format!("no payload type has {size} bytes").into()),
    }
}
