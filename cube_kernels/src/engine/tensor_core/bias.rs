//! A bias as tiles in shared memory. Read score by score, it would cost more than the products.

use super::{
    octet::{has_aligned_rows, readable},
    warp::lane,
};
use crate::{
    geometry::{Job, RowRange},
    launch::{DeviceTensor, Real},
    problem::{Bias, Problem},
    rule::{Node, Rule},
    tile::{Format, Fragment, OCTET, Registers, Tile, ptx},
};
use cubecl::{ir::FloatKind, prelude::*};

/// The format of the bias, if tiles of one head's queries can take it. A key limit would move them off its octets.
pub fn bias_format(problem: &Problem, rule: &Rule) -> Option<Format> {
    let bias = problem.bias.filter(|bias| bias.dtype != ElemType::Float(FloatKind::F64) && rule.key_limit.is_none())?;
    Some(Format::of(bias.dtype))
}

/// Whether the bias lies in rows that tiles can be loaded from, or is worth a copy that does. A plan knows no strides. A
/// copy of a view that is expanded along queries or keys could be larger than the device.
pub fn has_bias_rows(job @ Job { problem, .. }: Job<'_>) -> bool {
    problem.bias.is_some_and(|Bias { is_shared, .. }| {
        let bias = matrices(job);
        let is_worth_a_copy = problem.keys % OCTET == 0 || is_shared && problem.batch > 1;
        matches!(bias.strides[..], [.., row, 1] if row > 0) && (has_aligned_rows(&bias) || is_worth_a_copy)
    })
}

/// The bias, with aligned rows. Unlike those of a [`readable`] tensor, they may end within an octet: what a load brings
/// from past their end belongs to keys that do not exist, and so is masked.
pub fn readable_bias(job: Job<'_>, format: Format) -> DeviceTensor {
    let bias = matrices(job);
    if has_aligned_rows(&bias) { bias } else { readable(job.launcher, &bias, format) }
}

/// The bias, with a size of one for an axis that all read alike.
fn matrices(Job { rule, inputs, .. }: Job<'_>) -> DeviceTensor {
    let (capture, load) = rule.pairwise_load().expect("the problem has a bias");
    let mut bias = inputs.captures[capture].clone();
    for (axis, index) in rule.graph.node(load).operands().into_iter().take(2).enumerate() {
        if bias.strides[axis] == 0 || *rule.graph.node(index) == Node::Int(0) {
            bias.shape[axis] = 1;
        }
    }
    bias
}

/// The last batch entry and the last head of a bias. Any later ones read these.
#[derive(CubeType, CubeLaunch)]
pub struct BiasMatrices {
    last_batch: i32,
    last_head: i32,
}

impl BiasMatrices {
    pub fn bind(bias: &DeviceTensor) -> BiasMatricesLaunch {
        let [last_batch, last_head] = [0, 1].map(|axis| i32::try_from(bias.shape[axis] - 1).unwrap_or(i32::MAX));
        BiasMatricesLaunch { last_batch, last_head }
    }
}

#[cube]
impl BiasMatrices {
    /// The rows of the bias that belong to `queries`.
    pub fn rows(&self, queries: RowRange) -> RowRange {
        let (batch, head) = (min(queries.batch, self.last_batch), min(queries.head, self.last_head));
        RowRange::plain(batch, head, queries.first, queries.end)
    }
}

/// Where a unit holds the bias of its scores, by strip, octet and row. It has none without a `format`.
pub fn bias_registers(format: Option<Format>, fragment: Fragment) -> Registers {
    Registers::new("bias", format.map_or(0, |format| fragment.len() * format.size() / 4))
}

/// The bias of the unit's scores, in their order. `tile` starts at the first query of the unit's warp, whose first key is
/// channel `key`.
#[cube]
pub fn read_bias(tile: Tile, key: u32, #[comptime] fragment: Fragment) -> Sequence<Real> {
    let (format, octets) = (comptime!(tile.layout.format), comptime!(fragment.columns / 2));
    let registers = comptime!(bias_registers(Some(format), fragment));
    let (is_wide, transposed) = (comptime!(format == Format::F32), comptime!(fragment.transposed));
    let (by_four, pair_in_four) = (lane() / 4, lane() % 4 * 2);
    let own = if comptime!(is_wide && transposed) {
        tile.from(pair_in_four, key + by_four)
    } else if is_wide {
        tile.from(by_four, key + pair_in_four)
    } else if transposed {
        tile.from(lane() / 16 * 8 + lane() % 8, key + lane() / 8 % 2 * 8)
    } else {
        tile.from(lane() % 16, key + lane() / 16 * 8)
    };
    #[unroll]
    for pair in 0..comptime!(fragment.len() / 2) {
        let at = comptime!(
            fragment.orient((pair / (2 * octets) * 16 + pair % 2 * 8) as i32, (pair / 2 % octets * 8) as i32)
        );
        let (row, channel) = (comptime!(at.0 as usize), comptime!(at.1 as usize));
        if comptime!(is_wide && transposed) {
            #[unroll]
            for member in 0..2usize {
                let value = ptx::load_shared::<u32>(own.at(comptime!(row + member), channel));
                ptx::set::<u32>(registers, comptime!(2 * pair + member), value);
            }
        } else if is_wide {
            ptx::load_shared_registers(comptime!(registers.chunk(pair, 2)), own.at(row, channel));
        } else if comptime!(pair % 4 == 0) {
            ptx::ldmatrix(comptime!(registers.chunk(pair / 4, 4)), own.at(row, channel), transposed);
        }
    }
    let mut values = Sequence::<Real>::new();
    #[unroll]
    for i in 0..comptime!(fragment.len()) {
        let (octet, row) = (comptime!(i / (2 * fragment.rows)), comptime!(i / 2 % fragment.rows));
        let pair = comptime!((row / 2 * octets + octet) * 2 + row % 2);
        values.push(if is_wide {
            ptx::get::<Real>(registers, comptime!(2 * pair + i % 2))
        } else {
            ptx::unpack(ptx::get::<u32>(registers, pair), comptime!(i % 2), format)
        });
    }
    values
}
