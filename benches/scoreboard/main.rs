//! Times this crate beside PyTorch's attention kernels on one GPU. `docs/performance.md` has the method.

#[path = "../../tests/support/backward_from.rs"]
mod backward_from;
mod cases;
mod costs;
mod report;
mod timing;

use burn::tensor::{Device, DeviceType};
use burn_flash_attention::{Attention, Engine};
use cases::Case;
use clap::{Parser, ValueEnum};
use report::Times;
use std::process::{Command, ExitCode, Stdio};
use timing::Tensors;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Suite {
    /// Full and causal attention, beside cuDNN and FlashAttention-2; also with the Ampere engine forced.
    Dense,
    /// f32 beside PyTorch's memory-efficient attention, and dropout beside FlashAttention-2's.
    Options,
    /// Masks and score rules, beside compiled FlexAttention.
    Flex,
    /// Memory, tile tables, compile time, head sizes and determinism.
    Costs,
}

/// Prints CSV rows `suite,case,pass,who,ms`, and a table of ratios for each suite.
#[derive(Parser)]
struct Options {
    /// The suites to run [default: all].
    suites: Vec<Suite>,
    /// Run only the cases whose names contain this.
    #[arg(long, default_value = "")]
    filter: String,
    /// Time only this crate.
    #[arg(long)]
    no_peers: bool,
    /// A Python that has PyTorch with CUDA.
    #[arg(long, default_value = "python3")]
    python: String,
    /// `cargo bench` passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

/// Our sides of a suite, and the engine that each forces.
type Ours<'a> = &'a [(&'a str, Option<Engine>)];

fn time_ours(cases: &[Case], sides: Ours<'_>, device: &Device, times: &mut Times) {
    for case in cases {
        let tensors = Tensors::random(case.shape, case.dtype, device);
        let expected = tensors.expected(case);
        let forward = if case.is_training { &tensors.training() } else { &tensors };
        for &(who, engine) in sides {
            let attention = (case.attention)(case.shape[0], case.shape[1], device);
            let attention = engine.into_iter().fold(attention, Attention::engine);
            tensors.check(case, &attention, expected.clone());
            times.record(&case.name, "fwd", who, forward.forward_ms(|| attention.clone()));
            times.record(&case.name, "bwd", who, tensors.backward_ms(&attention));
        }
    }
}

/// The script travels inside this binary, so that the binary can be copied to another machine.
fn time_peers(python: &str, suite: &str, cases: &[Case], times: &mut Times) -> Result<(), String> {
    let failed = |error: std::io::Error| format!("cannot run {python}: {error}");
    let folder = tempfile::tempdir().map_err(failed)?;
    let script = folder.path().join("peers.py");
    std::fs::write(&script, include_str!("../peers.py")).map_err(failed)?;
    let output = Command::new(python)
        .arg(script)
        .arg(suite)
        .args(cases.iter().map(|case| &case.name))
        .stderr(Stdio::inherit())
        .output()
        .map_err(failed)?;
    for line in String::from_utf8_lossy(&output.stdout).lines() {
        match line.split(',').collect::<Vec<_>>()[..] {
            [_, case, pass, who, ms] if let Ok(ms) = ms.parse() => times.record(case, pass, who, ms),
            _ => eprintln!("{line}"),
        }
    }
    output.status.success().then_some(()).ok_or(format!("the peers failed under {python}"))
}

fn run(options: &Options) -> Result<(), String> {
    let device =
        Device::enumerate(DeviceType::Cuda).into_vec().into_iter().next().ok_or("the benchmark needs an NVIDIA GPU")?;
    eprintln!("{}", device.identity().map_or("an unknown card".into(), |card| card.name));
    let wanted = |suite| options.suites.is_empty() || options.suites.contains(&suite);
    if wanted(Suite::Costs) {
        costs::long_sequence_memory(&device);
        costs::rules(&device);
        costs::head_sizes_and_determinism(&device);
    }
    let both = [("ours", None), ("ours-ampere", Some(Engine::Ampere))];
    let suites = [
        (Suite::Dense, "dense", cases::dense(), &both[..], &["cudnn", "fa2"][..]),
        (Suite::Options, "options", cases::options(), &both[..1], &["efficient", "fa2"][..]),
        (Suite::Flex, "flex", cases::flex(), &both[..1], &["flex"][..]),
    ];
    let mut outcome = if wanted(Suite::Costs) { Ok(()) } else { Err(format!("no case contains `{}`", options.filter)) };
    for (suite, name, mut cases, ours, peers) in suites {
        cases.retain(|case| wanted(suite) && case.name.contains(&options.filter));
        if cases.is_empty() {
            continue;
        }
        let mut times = Times::new(name);
        time_ours(&cases, ours, &device, &mut times);
        device.memory_cleanup();
        timing::sync(&device);
        outcome = if options.no_peers { Ok(()) } else { time_peers(&options.python, name, &cases, &mut times) };
        for (who, _) in ours {
            times.print_ratios(&cases, who, if options.no_peers { &[] } else { peers });
        }
        outcome.clone().map_err(|error| format!("{error}; pass --python with one that has PyTorch, or --no-peers"))?;
    }
    outcome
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
