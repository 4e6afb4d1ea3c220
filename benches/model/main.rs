//! Times whole layers and models with this crate, in stock Burn and in PyTorch. `docs/performance.md` has the method.
//!
//! Each case has a process, for its own compiling, its own peak and its own failure. It warms up, prints a line, waits
//! for a line on its standard input, times its steps, and prints its row's cells.

mod gpt;
mod llama;
mod profile;

use burn::tensor::{Device, DeviceType, FloatDType, IntDType};
use burn_cubecl::kernel::matmul::MatmulStrategy;
use burn_flash_attention::Precision;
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

/// It queues one step.
type Step = Box<dyn FnMut() -> Outcome<()>>;

/// Each is a model, its length or its batch, and who runs it. `mixed` is `fused` with f32 weights and `Precision::Bf16`.
const CASES: [&str; 13] = [
    "gpt2-1024-fused",
    "gpt2-1024-burn",
    "gpt2-1024-torch",
    "gpt2-4096-fused",
    "gpt2-4096-burn",
    "gpt2-4096-torch",
    "layer-4096-fused",
    "layer-4096-mixed",
    "layer-4096-torch",
    "decode-1-fused",
    "decode-1-torch",
    "decode-32-fused",
    "decode-32-torch",
];
/// Of a step of GPT-2.
const TOKENS: usize = 8192;
/// The optimiser's second step differs from its first, and fusion settles after a few more.
const WARM_UP_STEPS: usize = 4;
const TIMED_STEPS: usize = 15;

/// Prints a row for each case.
#[derive(Parser)]
struct Options {
    /// Run only the cases whose names contain one of these, such as `gpt2-4096,layer`.
    #[arg(long, default_value = "")]
    filter: String,
    /// Leave PyTorch out.
    #[arg(long)]
    no_peers: bool,
    /// A Python that has PyTorch with CUDA.
    #[arg(long, default_value = "python3")]
    python: String,
    /// Let all cases warm up at once, and then take the card in turn. It needs 16 cores and a card of 140 GB.
    #[arg(long)]
    side_by_side: bool,
    /// Also list the kernels of one step of each of this crate's cases.
    #[arg(long)]
    profile: bool,
    /// This program starts itself again for each case.
    #[arg(long, hide = true)]
    case: Option<String>,
    /// `cargo bench` passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

fn measure(case: &str, is_profiled: bool) -> Outcome<()> {
    let [model, size, who] = case.split('-').collect::<Vec<_>>()[..] else {
        return Err(format!("there is no case {case}").into());
    };
    let mut device =
        Device::enumerate(DeviceType::Cuda).into_vec().into_iter().next().ok_or("there is no NVIDIA GPU")?;
    let float = if who == "mixed" { FloatDType::F32 } else { FloatDType::BF16 };
    device.configure((float, IntDType::I32)).map_err(|error| format!("{error:?}"))?;
    let (size, start): (usize, _) = (size.parse()?, Instant::now());
    let mut step = match model {
        "gpt2" => gpt::trainer(who == "fused", [TOKENS / size, size], &device),
        "layer" => llama::layer((who == "mixed").then_some(Precision::Bf16), &device),
        _ => llama::decoder(size, true, &device)?,
    };
    let mut seconds = |start: Instant| -> Outcome<f64> {
        step()?;
        device.sync().map_err(|error| error.to_string())?;
        Ok(start.elapsed().as_secs_f64())
    };
    let first = seconds(start)?;
    (1..WARM_UP_STEPS).try_for_each(|_| seconds(start).map(drop))?;
    println!("warm");
    io::stdin().read_line(&mut String::new())?;
    let mut times = (0..TIMED_STEPS).map(|_| seconds(Instant::now())).collect::<Outcome<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    let reserved = device.memory_pool_usage().ok_or("the device has no memory pool")?.bytes_reserved;
    println!("{:.2} | {:.1} | {first:.1}", times[TIMED_STEPS / 2] * 1e3, reserved as f64 / f64::from(1 << 30));
    if is_profiled && who != "burn" {
        // A graph's launches cannot be timed one by one.
        let mut step = if model == "decode" { llama::decoder(size, false, &device)? } else { step };
        let mut run = || step().and_then(|()| Ok(device.sync().map_err(|error| error.to_string())?));
        run()?;
        profile::print(case, run)?;
    }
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
    fn start(options: &Options, name: &str) -> Outcome<Self> {
        let is_peer = name.ends_with("torch");
        let mut command = Command::new(if is_peer { options.python.as_str().into() } else { env::current_exe()? });
        match is_peer {
            true => command.args(["-c", include_str!("peer.py"), name]),
            false => command.args(["--case", name]).args(options.profile.then_some("--profile")),
        };
        let caches = tempfile::tempdir()?;
        command.env("CUDA_CACHE_PATH", caches.path()).env("FLASH_ATTENTION_KERNEL_CACHE", caches.path());
        let process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut process = process.map_err(|error| format!("cannot run {:?}: {error}", command.get_program()))?;
        let lines = BufReader::new(process.stdout.take().ok_or("no pipe")?).lines();
        Ok(Self { name: name.into(), process, lines, _caches: caches })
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
    if let Some(case) = &options.case {
        return measure(case, options.profile);
    }
    let is_wanted = |case: &&str| {
        options.filter.split(',').any(|part| case.contains(part)) && !(options.no_peers && case.ends_with("torch"))
    };
    let cases: Vec<_> = CASES.into_iter().filter(is_wanted).collect();
    if cases.is_empty() {
        return Err(format!("no case contains `{}`", options.filter).into());
    }
    println!("| case | step, ms | peak GiB | first step, s |\n| --- | ---: | ---: | ---: |");
    let mut have_run = true;
    for together in cases.chunks(if options.side_by_side { cases.len() } else { 1 }) {
        let started = together.iter().map(|name| Case::start(options, name));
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
