//! How the gradient of a captured tensor is summed.

use super::plan::Engine;
use crate::{
    problem::{Hardware, Problem},
    rule::{Leaf, Node, Rule},
};
use cubecl::ir::{ElemType, FloatKind};

/// An exact sum takes 80 bytes, which makes this 320 MiB.
const MOST_EXACT_SUMS: usize = 1 << 22;
/// The same where nobody asked for them. It is small tensors whose elements get many terms.
const MOST_UNASKED_SUMS: usize = 1 << 16;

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

    /// The same on `engine`. Where products round no operand of f32, the rounding of the adds would be the largest
    /// error, so a small capture is summed exactly if it can be.
    pub(super) fn on(
        engine: Engine,
        problem: &Problem,
        rule: &Rule,
        hardware: &Hardware,
        capture: usize,
        shape: &[usize],
    ) -> Self {
        let is_unrounded = engine == Engine::Portable && problem.dtype == ElemType::Float(FloatKind::F32);
        let is_wanted = is_unrounded && shape.iter().product::<usize>() <= MOST_UNASKED_SUMS;
        let problem = Problem { is_deterministic: problem.is_deterministic || is_wanted, ..*problem };
        Self::of(&problem, rule, hardware, capture, shape).unwrap_or(Self::Rounded)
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
