//! Named registers.
//!
//! Inline PTX in CubeCL has one output and no in-out operands, but a product updates dozens of
//! registers in place. So those are declared by name and reached through moves, which ptxas removes.

use crate::launch::{Effect, Real, evaluate, run};
use cubecl::{intrinsic, prelude::*};

/// A run of named 32-bit registers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Registers {
    name: &'static str,
    first: usize,
    pub len: usize,
}

impl Registers {
    pub fn new(name: &'static str, len: usize) -> Self {
        Self { name, first: 0, len }
    }

    /// The `index`-th run of `len` of these.
    pub fn chunk(self, index: usize, len: usize) -> Self {
        assert!((index + 1) * len <= self.len, "{self:?} has no chunk {index} of {len}");
        Self { first: self.first + index * len, len, ..self }
    }

    pub(super) fn one(self, index: usize) -> String {
        format!("{}{}", self.name, self.chunk(index, 1).first)
    }

    /// As a vector operand.
    pub(super) fn list(self) -> String {
        format!("{{{}}}", (0..self.len).map(|index| self.one(index)).collect::<Vec<_>>().join(","))
    }
}

/// Must come at the start of the kernel, outside any branch.
#[cube]
pub fn declare(#[comptime] all: Vec<Registers>) {
    intrinsic!(|scope| for Registers { name, len, .. } in all.into_iter().filter(|run| run.len > 0) {
        run(scope, Effect::Ordered, format!(".reg .b32 {name}<{len}>;"), &[])
    })
}

#[cube]
pub fn get<T: Scalar>(#[comptime] registers: Registers, #[comptime] index: usize) -> T {
    intrinsic!(|scope| evaluate(scope, Effect::Ordered, format!("mov.b32 $0, {};", registers.one(index)), &[]))
}

#[cube]
pub fn set<T: Scalar>(#[comptime] registers: Registers, #[comptime] index: usize, value: T) {
    intrinsic!(|scope| run(scope, Effect::Ordered, format!("mov.b32 {}, $0;", registers.one(index)), &[value.expand]))
}

#[cube]
pub fn clear(#[comptime] registers: Registers) {
    intrinsic!(|scope| {
        let moves: String = (0..registers.len).map(|index| format!("mov.b32 {}, 0; ", registers.one(index))).collect();
        run(scope, Effect::Ordered, moves, &[])
    })
}

/// Multiplies each of the `rows` rows of an accumulator by its own factor.
#[cube]
pub fn scale_rows(#[comptime] registers: Registers, factors: &Array<Real>, #[comptime] rows: usize) {
    #[unroll]
    for row in 0..rows {
        scale_row(registers, factors[row], row, rows);
    }
}

#[cube]
fn scale_row(#[comptime] registers: Registers, factor: Real, #[comptime] row: usize, #[comptime] rows: usize) {
    intrinsic!(|scope| {
        let own = (0..registers.len).filter(|index| index / 2 % rows == row);
        let products: String = own.map(|index| format!("mul.f32 {0}, {0}, $0; ", registers.one(index))).collect();
        run(scope, Effect::Ordered, products, &[factor.expand])
    })
}

/// Gives this warpgroup's registers away, down to `count` for each thread.
#[cube]
pub fn shrink_registers(#[comptime] count: usize) {
    intrinsic!(|scope| run(scope, Effect::Memory, format!("setmaxnreg.dec.sync.aligned.u32 {count};"), &[]))
}

/// Waits until this warpgroup can have `count` registers for each thread.
#[cube]
pub fn grow_registers(#[comptime] count: usize) {
    intrinsic!(|scope| run(scope, Effect::Memory, format!("setmaxnreg.inc.sync.aligned.u32 {count};"), &[]))
}
