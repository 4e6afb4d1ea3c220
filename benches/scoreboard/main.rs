//! Times this crate beside PyTorch's attention kernels on one GPU. `docs/performance.md` has the method.

mod accuracy;
#[path = "../../tests/support/backward_from.rs"]
mod backward_from;
mod cases;
mod compiling;
mod costs;
#[path = "../../tests/support/large_rule.rs"]
mod large_rule;
mod python;
mod report;
mod sequences;
mod serving;
mod shapes;
mod timing;

use burn::tensor::{DType, Device, DeviceType, Tensor};
use burn_flash_attention::{Attention, Engine};
use cases::Case;
use clap::{Parser, ValueEnum};
use report::{Line, Times};
use std::process::ExitCode;
use timing::Tensors;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Suite {
    /// The shapes of real models, each beside its fastest peer.
    Models,
    /// Shapes of every kind, drawn from `--seed`, each beside its fastest peer.
    Random,
    /// Heads of 512 and latent caches, beside memory-efficient and unfused attention.
    Wide,
    /// Full and causal attention, beside cuDNN and FlashAttention-2; on Hopper also with the Ampere engine forced.
    Dense,
    /// f32 beside PyTorch's memory-efficient attention, and dropout beside FlashAttention-2's.
    Options,
    /// Masks and score rules, beside compiled FlexAttention.
    Flex,
    /// Sequences of different lengths in a pack, beside FlashAttention-2's variable-length kernel.
    Packed,
    /// One query against a cache, contiguous, in shuffled pages and in FP8, beside cuDNN and FlashAttention-2.
    Decode,
    /// Eight bits, shared prefixes and batch invariance, each beside the same call without.
    Serving,
    /// The time until a new rule has run in both passes, without the disk cache and with it.
    Compile,
    /// Errors against f64, over those of FlashAttention-2 on the same inputs.
    Accuracy,
    /// `memory`, `host` time, `rules` and their tables, and head `sizes` with determinism.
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
    /// The seed of the random suite.
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// How many shapes the random suite draws.
    #[arg(long, default_value_t = 200)]
    count: usize,
    /// A shape of your own, as a line of models.csv, to time in place of that suite's. It may be given several times.
    #[arg(long)]
    shape: Vec<shapes::Shape>,
    /// Time only this crate.
    #[arg(long)]
    no_peers: bool,
    /// A Python that has PyTorch with CUDA.
    #[arg(long, default_value = "python3")]
    python: String,
    /// The compile suite starts this program again for each of its cases.
    #[arg(long, hide = true)]
    compile_case: Option<String>,
    /// So do the suites of shapes.
    #[arg(long, hide = true)]
    prepare: Vec<shapes::Shape>,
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

/// Without that engine, a call that forces none takes Ampere's already.
fn has_hopper(device: &Device) -> bool {
    let x = Tensor::<4>::empty([1, 1, 128, 64], (device, DType::BF16));
    Attention::new().engine(Engine::Hopper).plan(&x, &x, &x).is_ok()
}

fn time_peers(python: &str, cases: &[Line], times: &mut Times) -> Result<(), String> {
    let arguments = [times.suite].into_iter().chain(cases.iter().map(|case| case.name.as_str()));
    python::run(python, include_str!("../peers.py"), arguments, |line| times.read(line))
}

/// Adds the peers to our `times`, and prints a table for each of `ours`.
fn compare(
    options: &Options,
    mut times: Times,
    lines: &[Line],
    [ours, peers]: [&[&str]; 2],
    device: &Device,
) -> Result<(), String> {
    device.memory_cleanup();
    timing::sync(device);
    let outcome = if options.no_peers { Ok(()) } else { time_peers(&options.python, lines, &mut times) };
    ours.iter().for_each(|who| times.print_ratios(lines, who, if options.no_peers { &[] } else { peers }));
    if times.suite == "decode" {
        times.print_ratios(lines, "ours-fp8", ours);
    }
    outcome
}

fn run(options: &Options) -> Result<(), String> {
    let device =
        Device::enumerate(DeviceType::Cuda).into_vec().into_iter().next().ok_or("the benchmark needs an NVIDIA GPU")?;
    if let Some(case) = &options.compile_case {
        return compiling::measure(case, &device);
    }
    if !options.prepare.is_empty() {
        shapes::prepare(&options.prepare, &device);
        return Ok(());
    }
    let is_all = options.suites.is_empty() && options.shape.is_empty();
    let wanted =
        |suite| is_all || options.suites.contains(&suite) || suite == Suite::Models && !options.shape.is_empty();
    eprintln!("{}", device.identity().map_or("an unknown card".into(), |card| card.name));
    let mut has_run = false;
    for (_, measure) in costs::ALL.iter().filter(|(name, _)| wanted(Suite::Costs) && name.contains(&options.filter)) {
        measure(&device);
        has_run = true;
    }
    if wanted(Suite::Compile) {
        has_run |= compiling::print_table(&options.filter)?;
    }

    if wanted(Suite::Serving) {
        has_run |= serving::print_table(&options.filter, &device);
    }
    let of_shapes = [
        (Suite::Models, "models", if options.shape.is_empty() { shapes::models() } else { options.shape.clone() }),
        (Suite::Wide, "wide", shapes::wide()),
        (Suite::Random, "random", shapes::draw(options.seed, options.count)),
    ];
    for (suite, name, mut cases) in of_shapes {
        cases.retain(|case| wanted(suite) && case.to_string().contains(&options.filter));
        if !cases.is_empty() {
            shapes::run(name, &cases, (!options.no_peers).then_some(&options.python), &device)?;
            has_run = true;
        }
    }

    let both = [("ours", None), ("ours-ampere", Some(Engine::Ampere))];
    let engines = if has_hopper(&device) { 2 } else { 1 };
    let batched = [
        (Suite::Dense, "dense", cases::dense(), &both[..engines], &["cudnn", "fa2"][..]),
        (Suite::Options, "options", cases::options(), &both[..1], &["efficient", "fa2"][..]),
        (Suite::Flex, "flex", cases::flex(), &both[..1], &["flex"][..]),
    ];
    for (suite, name, mut cases, ours, peers) in batched {
        cases.retain(|case| wanted(suite) && case.name.contains(&options.filter));
        if !cases.is_empty() {
            let mut times = Times::new(name);
            time_ours(&cases, ours, &device, &mut times);
            let (lines, ours): (Vec<_>, Vec<_>) =
                (cases.iter().map(Case::line).collect(), ours.iter().map(|side| side.0).collect());
            compare(options, times, &lines, [&ours, peers], &device)?;
            has_run = true;
        }
    }

    let of_sequences: [(_, _, _, sequences::Timer, [&[&str]; 2]); 2] = [
        (Suite::Packed, "packed", sequences::packed(), sequences::time_packed, [&["ours"], &["fa2"]]),
        (
            Suite::Decode,
            "decode",
            sequences::decode(),
            sequences::time_decode,
            [&["ours", "ours-paged"], &["cudnn", "fa2"]],
        ),
    ];
    for (suite, name, mut cases, time, sides) in of_sequences {
        cases.retain(|case| wanted(suite) && case.line.name.contains(&options.filter));
        if !cases.is_empty() {
            let mut times = Times::new(name);
            cases.iter().for_each(|case| time(case, &device, &mut times));
            compare(options, times, &cases.into_iter().map(|case| case.line).collect::<Vec<_>>(), sides, &device)?;
            has_run = true;
        }
    }
    if wanted(Suite::Accuracy) && !options.no_peers {
        has_run |= accuracy::print_table(&options.python, &options.filter, &device)?;
    }
    if has_run { Ok(()) } else { Err(format!("no case contains `{}`", options.filter)) }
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
