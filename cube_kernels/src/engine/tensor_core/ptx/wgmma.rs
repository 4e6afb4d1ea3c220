//! Matrix products on the tensor cores, by a whole warpgroup.
//!
//! A tile in shared memory is a row of *panels*. A panel holds 64 channels of every row of the tile,
//! 128 bytes to a row, under TMA's 128-byte swizzle, and is aligned to 1,024 bytes. A product has 64
//! rows; its columns are twice the registers of its accumulator.

use super::{Effect, Registers, run};
use crate::{launch::target_of, plan::Operand};
use cubecl::{intrinsic, prelude::*};

/// The channels of one panel.
pub const PANEL: usize = 64;
/// The bytes of one row of a panel.
pub const ROW_BYTES: usize = 128;
/// The terms that one instruction sums.
const DEPTH: usize = 16;

/// How a product reads a tile of `rows` rows.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Sum {
    /// It sums over the tile's channels.
    OverChannels { rows: usize },
    /// It sums over the tile's rows.
    OverRows { rows: usize },
}

impl Sum {
    /// Builds the matrix descriptor `name` for one instruction, from the start address in `input`.
    fn describe(self, name: &str, input: &str, step: usize) -> String {
        let (offset, leading_bytes) = match self {
            Self::OverChannels { rows } => (step * DEPTH / PANEL * rows * ROW_BYTES + step * DEPTH % PANEL * 2, 16),
            Self::OverRows { rows } => (step * DEPTH * ROW_BYTES, rows * ROW_BYTES),
        };
        let low = (offset >> 4) | (leading_bytes >> 4) << 16;
        // Groups of eight rows lie 1,024 bytes apart, and the swizzle is of 128 bytes.
        let high = (8 * ROW_BYTES) >> 4 | 1 << 30;
        format!("add.u32 low, {input}, {low}; mov.b64 {name}, {{low, {high}}}; ")
    }

    fn is_transposed(self) -> u8 {
        matches!(self, Self::OverRows { .. }).into()
    }
}

/// A product into `result`, with `depth` terms in each sum.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Product {
    pub half: Operand,
    pub result: Registers,
    pub depth: usize,
    /// Adds to what `result` holds.
    pub accumulate: bool,
}

impl Product {
    /// One instruction for each step. `operands` gives what precedes it, its two operands, and its flags.
    fn text(self, operands: impl Fn(usize) -> [String; 3]) -> String {
        let (half, columns, result) = (self.half.name(), self.result.len * 2, self.result.list());
        let steps = (0..self.depth / DEPTH).map(|step| {
            let [before, operands, flags] = operands(step);
            let add = u8::from(self.accumulate || step > 0);
            format!("{before}wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{half}.{half} {result}, {operands}, {add}, 1, 1, {flags}; ")
        });
        format!("{{ .reg .b32 low; .reg .b64 left, right; {} }}", steps.collect::<String>())
    }
}

/// The address as a descriptor holds it.
#[cube]
fn descriptor_start(address: u32) -> u32 {
    (address & 0x3ffff) >> 4
}

/// Starts a product of two tiles in shared memory.
#[cube]
pub fn multiply_tiles(
    #[comptime] product: Product,
    left: u32,
    #[comptime] left_sum: Sum,
    right: u32,
    #[comptime] right_sum: Sum,
) {
    intrinsic!(|scope| {
        let text = product.text(|step| {
            let before = left_sum.describe("left", "$0", step) + &right_sum.describe("right", "$1", step);
            [before, "left, right".into(), format!("{}, {}", left_sum.is_transposed(), right_sum.is_transposed())]
        });
        run(scope, Effect::Memory, text, &[left, right].map(|tile| descriptor_start::expand(scope, tile).expand))
    })
}

/// Starts a product of packed registers, laid out as an accumulator, and a tile in shared memory.
#[cube]
pub fn multiply_registers(
    #[comptime] product: Product,
    #[comptime] left: Registers,
    right: u32,
    #[comptime] right_sum: Sum,
) {
    intrinsic!(|scope| {
        let text = product.text(|step| {
            [
                right_sum.describe("right", "$0", step),
                format!("{}, right", left.chunk(step, 4).list()),
                right_sum.is_transposed().to_string(),
            ]
        });
        run(scope, Effect::Memory, text, &[descriptor_start::expand(scope, right).expand])
    })
}

/// Opens a batch of products: orders them after this thread's accesses to their registers.
#[cube]
pub fn begin_products() {
    intrinsic!(|scope| run(scope, Effect::Memory, "wgmma.fence.sync.aligned;", &[]))
}

/// Closes a batch of products.
#[cube]
pub fn commit_products() {
    intrinsic!(|scope| run(scope, Effect::Memory, "wgmma.commit_group.sync.aligned;", &[]))
}

/// Waits for all batches but the `pending` latest. Until then, their registers are not to be touched.
#[cube]
pub fn wait_for_products(#[comptime] pending: usize) {
    intrinsic!(|scope| run(scope, Effect::Memory, format!("wgmma.wait_group.sync.aligned {pending};"), &[]))
}

/// Goes before a branch that alone reads the `result` of a finished product. ptxas 12.8 and 12.9 crash on such a
/// product, so for them this reads all of it, to no effect that they could remove.
#[cube]
pub fn read_unconditionally(#[comptime] result: Registers) {
    intrinsic!(|scope| {
        if target_of(scope).is_some_and(|target| target.must_read_products) {
            let reads: String = (0..result.len).map(|i| format!("xor.b32 all, all, {}; ", result.one(i))).collect();
            let effect = "setp.eq.u32 p, all, 1; @p fence.proxy.async.shared::cta;";
            run(
                scope,
                Effect::Memory,
                format!("{{ .reg .b32 all; .reg .pred p; mov.b32 all, 0; {reads}{effect} }}"),
                &[],
            );
        }
    })
}
