//! The products of one step, and the registers that hold them.

use super::plan::{Operand, Operands};
use crate::{
    algorithm::Softmax,
    launch::{Real, real},
    tile::{Format, Product, RegisterOperand, Registers, ptx},
};
use cubecl::prelude::*;

/// One warp's share of `S = Q K^T` and `O += P V`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct ForwardProducts {
    pub s: Product,
    pub p: RegisterOperand,
    pub o: Product,
}

impl ForwardProducts {
    pub fn new(Operands { k, v, .. }: Operands, strips: usize, keys: usize) -> Self {
        let s = Product::new("s", strips, keys, k.channels);
        Self { s, p: s.rounded("p_rounded", v.format), o: Product::new("o", strips, v.channels, keys).accumulating() }
    }

    pub fn registers(self) -> Vec<Registers> {
        vec![self.s.result, self.p.registers, self.o.result]
    }
}

/// One warp's share of a backward step. If rows are keys, S, P, dP and dS are transposed, so that they feed dK and dV
/// straight from registers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct BackwardProducts {
    pub s: Product,
    pub dp: Product,
    pub p: RegisterOperand,
    pub ds: RegisterOperand,
    /// dK, or dQ if rows are queries.
    pub d_qk: Product,
    pub dv: Product,
}

impl BackwardProducts {
    /// The step has `columns` of the operands `qk` and `vo`. The warp has `own_columns` of its scores, and
    /// `own_channels` of the two gradients.
    pub fn new(
        [qk, vo]: [Operand; 2],
        strips: usize,
        columns: usize,
        own_columns: usize,
        own_channels: [usize; 2],
    ) -> Self {
        let [s, dp] = [("s", qk), ("dp", vo)].map(|(name, of)| Product::new(name, strips, own_columns, of.channels));
        let gradient = |name, channels| Product::new(name, strips, channels, columns).accumulating();
        let (p, ds) = (s.rounded("p_rounded", vo.format), s.rounded("ds_rounded", qk.format));
        Self { s, dp, p, ds, d_qk: gradient("d_qk", own_channels[0]), dv: gradient("dv", own_channels[1]) }
    }

    /// With those of the engine's own product for the dQ accumulator.
    pub fn registers(self, dq: Registers) -> Vec<Registers> {
        let Self { s, dp, p, ds, d_qk, dv } = self;
        vec![s.result, dp.result, p.registers, ds.registers, dq, d_qk.result, dv.result, statistic_pair()]
    }
}

/// The registers through which statistics are read from shared memory.
pub fn statistic_pair() -> Registers {
    Registers::new("statistic", 2)
}

/// The results of a finished product.
#[cube]
pub fn read_result(#[comptime] product: Product) -> Array<Real> {
    let mut values = Array::<Real>::new(product.result.len);
    #[unroll]
    for i in 0..product.result.len {
        values[i] = ptx::get::<Real>(product.result, i);
    }
    values
}

/// The results that go into one word of an operand of eight bits: a row's pairs of two octets. The right operand has its
/// terms in that order.
pub fn in_word(word: usize) -> [usize; 4] {
    [0, 1, 4, 5].map(|offset| word / 2 * 8 + word % 2 * 2 + offset)
}

/// Rounds `values` into the left operand of a product.
#[cube]
pub fn write_rounded(#[comptime] to: RegisterOperand, values: &Array<Real>) {
    #[unroll]
    for i in 0..to.registers.len {
        if comptime!(to.format == Format::F32) {
            ptx::set::<Real>(to.registers, i, ptx::round_to_tf32(values[i]));
        } else if comptime!(to.format == Format::E4m3) {
            let (a, b) = (values[comptime!(in_word(i)[0])], values[comptime!(in_word(i)[1])]);
            let (c, d) = (values[comptime!(in_word(i)[2])], values[comptime!(in_word(i)[3])]);
            ptx::set::<u32>(to.registers, i, ptx::pack_bytes(a, b, c, d, to.format));
        } else {
            ptx::set::<u32>(
                to.registers,
                i,
                ptx::pack(values[comptime!(2 * i)], values[comptime!(2 * i + 1)], to.format),
            );
        }
    }
}

/// Multiplies O by the corrections of a step. If it `is_lazy`, it first tests whether the step has raised any maximum.
#[cube]
pub fn rescale(softmax: &Softmax, #[comptime] o: Registers, #[comptime] is_lazy: bool) {
    let rows = comptime!(softmax.fragment.rows);
    if is_lazy {
        let mut has_risen = false;
        #[unroll]
        for r in 0..rows {
            has_risen = has_risen || softmax.correction[r] != real(1.0);
        }
        if plane_any(has_risen) {
            ptx::scale_rows(o, &softmax.correction, rows);
        }
    } else {
        ptx::scale_rows(o, &softmax.correction, rows);
    }
}
