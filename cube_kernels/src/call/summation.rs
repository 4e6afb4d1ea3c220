//! How the gradient of a captured tensor is summed.

use crate::{
    problem::{Hardware, Problem},
    rule::{Leaf, Node, Rule},
};

/// An exact sum takes 80 bytes, which makes this 320 MiB.
const MOST_EXACT_SUMS: usize = 1 << 22;

/// How cubes add to the gradient of a capture.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Summation {
    /// In floats, which round differently in each order.
    Rounded,
    /// In wide integers, which do not round at all.
    Exact,
}

/// Why the gradient of a capture cannot be bit-equal from run to run.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Unordered {
    /// Exact sums would take too much memory.
    #[error("exact sums are kept for at most {MOST_EXACT_SUMS} elements")]
    TooLarge,
    /// They hold the range of f32.
    #[error("there are no exact sums in f64")]
    Double,
    /// They are made of 64-bit atomic adds.
    #[error("exact sums need f64 and 64-bit atomics, which the device lacks")]
    Device,
}

impl Summation {
    /// For capture number `capture`, which has `shape`.
    pub fn of(
        problem: &Problem,
        rule: &Rule,
        hardware: &Hardware,
        capture: usize,
        shape: &[usize],
    ) -> Result<Self, Unordered> {
        if !problem.is_deterministic || has_one_term_each(problem, rule, capture, shape) {
            Ok(Self::Rounded)
        } else if problem.real().size() > 4 {
            Err(Unordered::Double)
        } else if !hardware.has_exact_sums {
            Err(Unordered::Device)
        } else if shape.iter().product::<usize>() > MOST_EXACT_SUMS {
            Err(Unordered::TooLarge)
        } else {
            Ok(Self::Exact)
        }
    }
}

/// Whether no element gets a second add: each score reads an element of its own, or each head a sink.
fn has_one_term_each(problem: &Problem, rule: &Rule, capture: usize, shape: &[usize]) -> bool {
    let reads = rule.reads([rule.score, rule.sink], capture);
    let [read] = reads[..] else { return false };
    let Node::Load { indices, .. } = rule.graph.node(read) else { return false };
    let tells_apart = |(leaf, size): (Leaf, usize)| {
        let mut axes = indices.iter().zip(shape);
        size <= 1 || axes.any(|(&index, &len)| *rule.graph.node(index) == Node::Leaf(leaf) && len >= size)
    };
    let (batch, Problem { heads, queries, keys, .. }) = (problem.sequences(), *problem);
    match rule.reads([rule.score], capture).is_empty() {
        true => tells_apart((Leaf::Head, heads)),
        false => [(Leaf::Batch, batch), (Leaf::Head, heads), (Leaf::Query, queries), (Leaf::Key, keys)]
            .into_iter()
            .all(tells_apart),
    }
}
