//! What the plans of the two tensor-core engines have in common.

use super::Unfit;
use crate::{Precision, Problem};
use cubecl::ir::{ElemType, FloatKind};

/// The widest head whose sums fit in a thread's registers.
const WIDEST_HEAD: usize = 256;

/// The type that the tensor cores multiply.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Operand {
    Bf16,
    F16,
    /// Stored as f32, and rounded on its way into a product.
    Tf32,
}

impl Operand {
    pub fn dtype(self) -> ElemType {
        ElemType::Float(match self {
            Self::Bf16 => FloatKind::BF16,
            Self::F16 => FloatKind::F16,
            Self::Tf32 => FloatKind::F32,
        })
    }

    /// The bytes of one value in memory.
    pub fn size(self) -> usize {
        self.dtype().size()
    }
}

/// The products of a call. Head sizes are rounded up to the 16 terms that an instruction sums.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Heads {
    pub operand: Operand,
    /// The channels of q and k.
    pub scoring: usize,
    /// The channels of v and the output.
    pub weighting: usize,
}

impl Heads {
    pub fn of(problem: &Problem) -> Result<Self, Unfit> {
        let operand = match (problem.dtype, problem.precision) {
            (ElemType::Float(FloatKind::BF16), _) | (ElemType::Float(FloatKind::F32), Precision::Bf16) => Operand::Bf16,
            (ElemType::Float(FloatKind::F16), _) | (ElemType::Float(FloatKind::F32), Precision::F16) => Operand::F16,
            (ElemType::Float(FloatKind::F32), Precision::Tf32) => Operand::Tf32,
            (dtype, _) => return Err(Unfit::Exact(dtype.to_string())),
        };
        if problem.widest_head() > WIDEST_HEAD {
            return Err(Unfit::HeadSize { size: problem.widest_head(), limit: WIDEST_HEAD });
        }
        let [scoring, weighting] = [problem.head_size, problem.value_size].map(|size| size.next_multiple_of(16));
        Ok(Self { operand, scoring, weighting })
    }

    pub fn widest(self) -> usize {
        self.scoring.max(self.weighting)
    }
}

/// What a backward kernel's cubes own, and which gradients they give.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Sweep {
    /// Keys, for all three gradients in five products. That of q is summed by atomic adds.
    Whole,
    /// Keys, for the gradients of k and v in four products.
    Keys,
    /// Queries, for the gradient of q in three products.
    Queries,
}

impl Sweep {
    /// Whether rows are keys.
    pub fn is_transposed(self) -> bool {
        self != Self::Queries
    }

    /// The maxima, log-sums and deltas that come with a step's `columns`, if those are queries.
    pub fn statistics_bytes(self, columns: usize) -> usize {
        if self.is_transposed() { columns * 3 * 4 } else { 0 }
    }
}

/// The kernels of a tensor-core engine, by their shapes.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Kernels<Forward, Backward> {
    pub(crate) forward: Forward,
    /// One for each sweep. The first owns keys.
    pub(crate) backward: Vec<Backward>,
}

impl<Forward, Backward> Kernels<Forward, Backward> {
    pub(super) fn new(
        problem: &Problem,
        forward: Result<Forward, Unfit>,
        backward: impl Fn(Sweep) -> Result<Backward, Unfit>,
    ) -> Result<Self, Unfit> {
        let sweeps: &[Sweep] = if problem.is_deterministic { &[Sweep::Keys, Sweep::Queries] } else { &[Sweep::Whole] };
        Ok(Self { forward: forward?, backward: sweeps.iter().copied().map(backward).collect::<Result<_, _>>()? })
    }
}

/// The first of `choices` whose shared memory, in `bytes`, is no more than is `offered`.
pub(super) fn first_that_fits<T>(
    choices: impl IntoIterator<Item = T>,
    bytes: impl Fn(&T) -> usize,
    offered: usize,
) -> Result<T, Unfit> {
    let mut needed = usize::MAX;
    for choice in choices {
        if bytes(&choice) <= offered {
            return Ok(choice);
        }
        needed = needed.min(bytes(&choice));
    }
    Err(Unfit::SharedMemory { needed, offered })
}
