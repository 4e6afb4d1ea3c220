//! Times a training step of GPT-2 small with this crate, in stock Burn and in PyTorch. `docs/performance.md` has the method.
//!
//! Each case has a process, for its own compiling, its own peak and its own failure. It warms up, prints a line, waits
//! for a line on its standard input, times its steps, and prints its row's cells.

mod gpt;

use burn::tensor::{Device, DeviceType, FloatDType, IntDType};
use burn_cubecl::kernel::matmul::MatmulStrategy;
use clap::Parser;
use std::{
    env,
    error::Error,
    io::{self, BufRead, BufReader, Write},
    process::{Child, ChildStdout, Command, ExitCode, Stdio},
    time::Instant,
};
use tempfile::TempDir;

type Outcome<T> = Result<T, Box<dyn Error>>;

const TOKENS: usize = 8192;
const LENGTHS: [usize; 2] = [1024, 4096];
/// The optimiser's second step differs from its first, and fusion settles after a few more.
const WARM_UP_STEPS: usize = 4;
const TIMED_STEPS: usize = 15;

/// Prints a row for each of `fused`, `burn` and `torch` at each length.
#[derive(Parser)]
struct Options {
    /// Run only the cases whose names contain this, such as `fused-4096`.
    #[arg(long, default_value = "")]
    filter: String,
    /// Leave PyTorch out.
    #[arg(long)]
    no_peers: bool,
    /// A Python that has PyTorch with CUDA.
    #[arg(long, default_value = "python3")]
    python: String,
    /// Let all cases warm up at once, and then take the card in turn. It needs 12 cores and a card of 140 GB.
    #[arg(long)]
    side_by_side: bool,
    /// This program starts itself again for each case.
    #[arg(long, hide = true, num_args = 2)]
    case: Vec<String>,
    /// `cargo bench` passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

fn measure(who: &str, length: usize) -> Outcome<()> {
    let mut device =
        Device::enumerate(DeviceType::Cuda).into_vec().into_iter().next().ok_or("there is no NVIDIA GPU")?;
    device.configure((FloatDType::BF16, IntDType::I32)).map_err(|error| format!("{error:?}"))?;
    let mut train = gpt::trainer(who == "fused", [TOKENS / length, length], &device);
    let mut seconds = |steps: usize| -> Outcome<Vec<f64>> {
        let step = |_| {
            let start = Instant::now();
            let loss = train()?;
            Ok(loss.is_finite().then(|| start.elapsed().as_secs_f64()).ok_or(format!("the loss is {loss}"))?)
        };
        (0..steps).map(step).collect()
    };
    let first = seconds(WARM_UP_STEPS)?[0];
    println!("warm");
    io::stdin().read_line(&mut String::new())?;
    let mut times = seconds(TIMED_STEPS)?;
    times.sort_by(f64::total_cmp);
    let reserved = device.memory_pool_usage().ok_or("the device has no memory pool")?.bytes_reserved;
    println!("{:.1} | {:.1} | {first:.1}", times[TIMED_STEPS / 2] * 1e3, reserved as f64 / f64::from(1 << 30));
    Ok(())
}

struct Case {
    name: String,
    process: Child,
    lines: io::Lines<BufReader<ChildStdout>>,
    /// For the driver's cache of compiled kernels and for this crate's, so that no case starts on another's work.
    _caches: TempDir,
}

impl Case {
    fn start(options: &Options, who: &str, length: usize) -> Outcome<Self> {
        let mut command =
            Command::new(if who == "torch" { options.python.as_str().into() } else { env::current_exe()? });
        match who {
            "torch" => command.args(["-c", include_str!("gpt.py"), &(TOKENS / length).to_string()]),
            _ => command.args(["--case", who]),
        };
        let caches = tempfile::tempdir()?;
        command.env("CUDA_CACHE_PATH", caches.path()).env("FLASH_ATTENTION_KERNEL_CACHE", caches.path());
        let process = command.arg(length.to_string()).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut process = process.map_err(|error| format!("cannot run {:?}: {error}", command.get_program()))?;
        let lines = BufReader::new(process.stdout.take().ok_or("no pipe")?).lines();
        Ok(Self { name: format!("{who}-{length}"), process, lines, _caches: caches })
    }

    fn wait_until_warm(&mut self) {
        self.lines.next();
    }

    /// Prints its row, and tells whether it ran. If not, it has said why on standard error.
    fn finish(mut self) -> Outcome<bool> {
        let asked = self.process.stdin.take().ok_or("no pipe")?.write_all(b"\n");
        let cells = asked.ok().and_then(|()| self.lines.next()?.ok());
        println!("| {} | {} |", self.name, cells.as_deref().unwrap_or("failed | |"));
        Ok(self.process.wait()?.success())
    }
}

fn run(options: &Options) -> Outcome<()> {
    if matches!(MatmulStrategy::default(), MatmulStrategy::Cube) {
        return Err("Burn is not at its best without autotune; build with `--features burn/autotune`".into());
    }
    if let [who, length] = &options.case[..] {
        return measure(who, length.parse()?);
    }
    let sides = ["fused", "burn", "torch"].into_iter().filter(|&who| who != "torch" || !options.no_peers);
    let mut cases: Vec<_> =
        LENGTHS.into_iter().flat_map(|length| sides.clone().map(move |who| (who, length))).collect();
    cases.retain(|(who, length)| format!("{who}-{length}").contains(&options.filter));
    if cases.is_empty() {
        return Err(format!("no case contains `{}`", options.filter).into());
    }
    println!("| case | step, ms | peak GiB | first step, s |\n| --- | ---: | ---: | ---: |");
    let mut have_run = true;
    for together in cases.chunks(if options.side_by_side { cases.len() } else { 1 }) {
        let started = together.iter().map(|&(who, length)| Case::start(options, who, length));
        let mut started = started.collect::<Outcome<Vec<_>>>()?;
        started.iter_mut().for_each(Case::wait_until_warm);
        for case in started {
            have_run &= case.finish()?;
        }
    }
    if have_run { Ok(()) } else { Err("a case failed".into()) }
}

fn main() -> ExitCode {
    match run(&Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
