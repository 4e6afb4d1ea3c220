//! Each pass of a shape against its fastest peer.

use super::shape::{Float, Kind, Shape, word};
use crate::report::Times;
use clap::ValueEnum;

const PEERS: [&str; 5] = ["cudnn", "fa2", "efficient", "flex", "unfused"];
/// Below this, the host's time would count for much of an eager call.
const GRAPH_BELOW_MS: f64 = 0.1;
/// A longer table shows only so many of its worst passes.
const MOST_LINES: usize = 60;
const WORST_LINES: usize = 20;

struct Outcome<'a> {
    shape: &'a Shape,
    pass: &'a str,
    ours: f64,
    peer: (&'a str, f64),
    /// If those times are from graphs, ours and the fastest peer's without.
    eager: Option<[f64; 2]>,
}

impl<'a> Outcome<'a> {
    fn new(times: &Times, shape: &'a Shape, pass: &'a str) -> Option<Self> {
        let sides = |pass: &str| {
            let peers = PEERS.into_iter().filter_map(|peer| Some((peer, times.get(&shape.name, pass, peer)?)));
            times.get(&shape.name, pass, "ours").zip(peers.min_by(|a, b| a.1.total_cmp(&b.1)))
        };
        let (ours, peer) = sides(pass)?;
        Some(match sides(&format!("{pass}-graph")).filter(|(_, (_, ms))| *ms < GRAPH_BELOW_MS) {
            Some((in_graph, own_peer)) => {
                Self { shape, pass, ours: in_graph, peer: own_peer, eager: Some([ours, peer.1]) }
            }
            None => Self { shape, pass, ours, peer, eager: None },
        })
    }

    fn ratio(&self) -> f64 {
        self.peer.1 / self.ours
    }

    fn print(&self) {
        let (Self { shape, pass, .. }, [ours, peer]) = (self, [self.ours, self.peer.1].map(|ms| ms * 1e3));
        let eager =
            self.eager.map(|[ours, peer]| format!("{:.0} and {:.0}", ours * 1e3, peer * 1e3)).unwrap_or_default();
        println!("| {shape} | {pass} | {ours:.1} | {} | {peer:.1} | {:.2}x | {eager} |", self.peer.0, self.ratio());
    }
}

fn print_mean(name: &str, outcomes: &[Outcome<'_>], is_counted: impl Fn(&Shape) -> bool) {
    let ratios: Vec<f64> = outcomes.iter().filter(|outcome| is_counted(outcome.shape)).map(Outcome::ratio).collect();
    if let Some(lowest) = ratios.iter().copied().reduce(f64::min) {
        let mean = (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp();
        println!("| {name} | {} | {mean:.2}x | {lowest:.2}x |", ratios.len());
    }
}

pub fn print(times: &Times, shapes: &[Shape]) {
    let passes = shapes.iter().flat_map(|shape| shape.passes().iter().map(move |&pass| (shape, pass)));
    let mut outcomes = Vec::new();
    for (shape, pass) in passes {
        match Outcome::new(times, shape, pass) {
            Some(outcome) => outcomes.push(outcome),
            None => println!("no peer ran {pass} of {shape}"),
        }
    }
    let shown = if outcomes.len() > MOST_LINES { WORST_LINES } else { MOST_LINES };
    if outcomes.len() > shown {
        outcomes.sort_by(|a, b| a.ratio().total_cmp(&b.ratio()));
    }
    println!(
        "\n| {} | pass | microseconds | fastest peer | microseconds | ratio | eager, if in a graph |",
        times.suite
    );
    println!("| --- | --- | ---: | --- | ---: | ---: | --- |");
    outcomes.iter().take(shown).for_each(Outcome::print);
    println!("\n| {} | passes | geometric mean | lowest |\n| --- | ---: | ---: | ---: |", times.suite);
    for &kind in Kind::value_variants() {
        print_mean(&word(kind), &outcomes, |shape| shape.kind == kind && shape.float != Float::F32);
    }
    print_mean("all in 16 bits", &outcomes, |shape| shape.float != Float::F32);
    print_mean("all in f32", &outcomes, |shape| shape.float == Float::F32);
    println!();
}

/// For wide heads: each pass against both peers that take it, and as a rate. A latent cache is timed in a graph.
pub fn print_rates(times: &Times, shapes: &[Shape]) {
    println!("\n| wide | pass | microseconds | TFLOP/s | TB/s of keys | vs memory-efficient | vs unfused |");
    println!("| --- | --- | ---: | ---: | ---: | ---: | ---: |");
    for (shape, &pass) in shapes.iter().flat_map(|shape| shape.passes().iter().map(move |pass| (shape, pass))) {
        let is_latent = shape.kind == Kind::Latent;
        let in_graph = |who| times.get(&shape.name, "fwd-graph", who).filter(|_| is_latent);
        let time = |who| in_graph(who).or(times.get(&shape.name, pass, who));
        let Some(ms) = time("ours") else { continue };
        let [efficient, unfused] =
            ["efficient", "unfused"].map(|peer| time(peer).map(|own| format!("{:.2}x", own / ms)).unwrap_or_default());
        let tflops = shape.flops() * if pass == "bwd" { 2.5 } else { 1.0 } / ms / 1e9;
        let bytes = shape.batch * shape.lengths[1] * shape.sizes[0] * shape.dtype().size();
        let bandwidth = if is_latent { format!("{:.2}", bytes as f64 / ms / 1e9) } else { String::new() };
        println!("| {} | {pass} | {:.1} | {tflops:.0} | {bandwidth} | {efficient} | {unfused} |", shape.name, ms * 1e3);
    }
    if let Some(ms) = times.get("copy-1gib", "fwd", "torch") {
        println!("\nA copy reads and writes {:.2} TB/s.\n", 2f64.powi(31) / ms / 1e9);
    }
}
