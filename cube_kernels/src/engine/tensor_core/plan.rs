//! What the plans of the two tensor-core engines have in common.

use crate::{
    engine::common::{Unfit, oriented},
    problem::{Precision, Problem},
    tile::{Format, TileLayout},
};
use cubecl::ir::{ElemType, FloatKind};

/// The widest head whose sums fit in a thread's registers.
const WIDEST_HEAD: usize = 256;

/// One of q, k and v, as the products take it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Operand {
    pub format: Format,
    /// Its head size, rounded up to the 16 terms that an instruction sums.
    pub channels: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Operands {
    pub q: Operand,
    pub k: Operand,
    pub v: Operand,
}

impl Operands {
    pub fn of(problem: &Problem) -> Result<Self, Unfit> {
        let format = match (problem.dtype, problem.precision) {
            (ElemType::Float(FloatKind::BF16), _) | (ElemType::Float(FloatKind::F32), Precision::Bf16) => Format::Bf16,
            (ElemType::Float(FloatKind::F16), _) | (ElemType::Float(FloatKind::F32), Precision::F16) => Format::F16,
            (ElemType::Float(FloatKind::F32), Precision::Tf32) => Format::F32,
            (dtype, _) => return Err(Unfit::Exact(dtype.to_string())),
        };
        if problem.widest_head() > WIDEST_HEAD {
            return Err(Unfit::HeadSize { size: problem.widest_head(), limit: WIDEST_HEAD });
        }
        let operand = |size: usize| Operand { format, channels: size.next_multiple_of(16) };
        Ok(Self { q: operand(problem.head_size), k: operand(problem.head_size), v: operand(problem.value_size) })
    }

    /// The output, and its gradient.
    pub fn out(self) -> Operand {
        Operand { channels: self.v.channels, ..self.q }
    }

    pub fn widest(self) -> usize {
        self.k.channels.max(self.v.channels)
    }

    /// The [`Side`] of a backward kernel's rows, and that of its columns.
    pub fn sides(self, kind: BackwardKind) -> [[Operand; 2]; 2] {
        oriented([self.q, self.out()], [self.k, self.v], kind.is_transposed())
    }
}

/// The gradients that a backward kernel gives.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum BackwardKind {
    /// All three, in five products. A cube owns keys, and adds atomically to an f32 accumulator for dQ.
    DqDkDv,
    /// A cube owns keys, and has four products.
    DkDv,
    /// A cube owns queries, and has three products.
    Dq,
}

impl BackwardKind {
    /// Whether rows are keys.
    pub fn is_transposed(self) -> bool {
        self != Self::Dq
    }

    pub fn accumulates_dq(self) -> bool {
        self == Self::DqDkDv
    }
}

/// What comes with a step's columns if they are `queries`: a row of maxima, one of log-sums and one of deltas.
pub fn statistics_tile(queries: usize) -> TileLayout {
    TileLayout::floats(3, queries)
}

/// The kernels of a tensor-core engine, by their shapes.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Kernels<Forward, Backward> {
    pub forward: Forward,
    /// In the order of their launches. The first owns keys. A cache has none.
    pub backward: Vec<Backward>,
}

impl<Forward, Backward> Kernels<Forward, Backward> {
    pub fn new(
        problem: &Problem,
        forward: Result<Forward, Unfit>,
        backward: impl Fn(BackwardKind) -> Result<Backward, Unfit>,
    ) -> Result<Self, Unfit> {
        let kinds: &[BackwardKind] = match problem.is_deterministic {
            _ if problem.is_cached() => &[],
            true => &[BackwardKind::DkDv, BackwardKind::Dq],
            false => &[BackwardKind::DqDkDv],
        };
        Ok(Self { forward: forward?, backward: kinds.iter().copied().map(backward).collect::<Result<_, _>>()? })
    }
}

/// The first of `choices` whose shared memory, in `bytes`, is no more than is `offered`.
pub fn first_that_fits<T: Copy>(
    choices: impl IntoIterator<Item = T>,
    bytes: impl Fn(T) -> usize,
    offered: usize,
) -> Result<T, Unfit> {
    let mut needed = usize::MAX;
    for choice in choices {
        if bytes(choice) <= offered {
            return Ok(choice);
        }
        needed = needed.min(bytes(choice));
    }
    Err(Unfit::SharedMemory { needed, offered })
}
