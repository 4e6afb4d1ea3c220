//! What the plans of the two tensor-core engines have in common.

use crate::{
    engine::common::{Unfit, oriented},
    geometry::{CELL, Tiling},
    problem::{Precision, Problem},
    rule::Rule,
    schedule::{Pace, Workload},
    tile::{Format, TileLayout},
};
use cubecl::ir::{ElemType, FloatKind};

/// The widest head whose sums fit in the registers of one warp, and of two.
pub const WIDEST_WHOLE_HEAD: usize = 256;
const WIDEST_HEAD: usize = 576;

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
        if problem.precision == Precision::Fp8 {
            return Self::of_eight_bits(problem);
        }
        // Operands of 16 bits would cost a copy of the whole cache.
        let keeps_precision = !problem.is_cached() || problem.has_fp8_cache || problem.precision == Precision::Exact;
        let format = match (problem.dtype, if keeps_precision { problem.precision } else { Precision::Tf32 }) {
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

    /// The rotation of q and k takes a power of two of channels.
    fn of_eight_bits(problem: &Problem) -> Result<Self, Unfit> {
        let k = Operand { format: Format::Int8, channels: problem.head_size.next_power_of_two().max(64) };
        let v = Operand { format: Format::E4m3, channels: problem.value_size.next_multiple_of(64) };
        match problem.widest_head() {
            _ if problem.dtype.size() > 4 => Err(Unfit::Exact(problem.dtype.to_string())),
            size if size > WIDEST_WHOLE_HEAD => Err(Unfit::HeadSize { size, limit: WIDEST_WHOLE_HEAD }),
            _ => Ok(Self { q: k, k, v }),
        }
    }

    pub fn has_eight_bits(self) -> bool {
        self.q.format.size() == 1
    }

    /// The output, and its gradient.
    pub fn out(self) -> Operand {
        Operand { channels: self.v.channels, ..self.q }
    }

    /// The bytes of one key and its value.
    pub fn column_bytes(self) -> usize {
        self.k.channels * self.k.format.size() + self.v.channels * self.v.format.size()
    }

    /// The floating-point operations of one step of a forward kernel, or of a backward kernel of some `kind`.
    pub fn operations(self, tiling: Tiling, kind: Option<BackwardKind>) -> f64 {
        let [of_keys, of_values] = match kind {
            None => [1, 1],
            Some(BackwardKind::Dq) => [2, 1],
            Some(kind) => [2 + usize::from(kind.multiplies_dq()), 2],
        };
        (2 * tiling.rows * tiling.columns * (of_keys * self.k.channels + of_values * self.v.channels)) as f64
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
    /// All three, where one tile holds a sequence's keys. It stores dQ itself and computes its own deltas, so the
    /// pass has no other launch.
    OneTile,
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

    /// Whether a cube that owns keys has a product for dQ.
    pub fn multiplies_dq(self) -> bool {
        matches!(self, Self::DqDkDv | Self::OneTile)
    }

    /// The kernels of a pass, in the order of their launches. With dQ `apart` there are no atomic adds.
    pub fn of_pass(apart: bool) -> &'static [Self] {
        if apart { &[Self::DkDv, Self::Dq] } else { &[Self::DqDkDv] }
    }
}

/// What comes with a step's columns if they are `queries`: a row of maxima, one of log-sums and one of deltas.
pub fn statistics_tile(queries: usize) -> TileLayout {
    TileLayout::floats(3, queries)
}

/// Whether a launch of `tiling` ends sooner with its tiles split.
pub fn needs_splitting(problem: &Problem, tiling: Tiling, pace: Pace) -> bool {
    Workload::of(problem, tiling, pace).best_splits() > 1
}

/// The rows that the queries of one key head take in the longest sequence, in slots of `each`.
pub fn packed_rows(problem: &Problem, each: usize) -> usize {
    problem.longest_queries.next_multiple_of(each) * problem.group()
}

/// Whether a slot may be one query of two heads. With one query, slots of two would leave every other row empty.
pub fn can_pair_heads(problem: &Problem, rule: &Rule) -> bool {
    let has_rule = rule.score.or(rule.keep).or(rule.sink).or(rule.retain).is_some();
    problem.longest_queries == 1 && problem.group().is_multiple_of(2) && !has_rule
}

/// Whether the tiles of a batch or a pack may pack GQA. Such tiles skip only what the bounds of a mask rule settle, and
/// evaluate it everywhere else.
pub fn may_pack_gqa(problem: &Problem, rule: &Rule) -> bool {
    rule.keep.is_none() || problem.longest_queries <= CELL || rule.masks_rows_alike()
}

/// Whether tiles of `rows` are far fuller with the queries of all heads of a group, in slots of `each`.
pub fn gains_by_packing(problem: &Problem, rows: usize, each: usize) -> bool {
    let apart = problem.typical().queries.div_ceil(rows) * problem.group();
    problem.is_dense() && 5 * packed_rows(problem, each).div_ceil(rows) < 4 * apart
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
