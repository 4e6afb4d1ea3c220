//! `wgmma`: asynchronous matrix products by a warpgroup, which is four warps.
//!
//! A product has 64 rows, and its tiles are in [panels](Swizzle::Panels). Tiles of eight bits can only be summed over their
//! channels.

use super::{
    product::{Product, Read, RegisterOperand},
    registers::Registers,
};
use crate::{
    launch::{Effect, run, target_of},
    tile::{
        layout::{Format, Swizzle},
        view::Tile,
    },
};
use cubecl::{intrinsic, prelude::*};

/// Builds the matrix descriptor `name` for instruction number `step`, from the start address in `input`.
fn describe(read: Read, name: &str, input: &str, step: usize) -> String {
    let (layout, (row, channel)) = (read.layout, read.place(0, step * read.layout.format.terms()));
    assert!(layout.swizzle == Swizzle::Panels && (layout.format.size() == 2 || !read.is_over_rows));
    let leading_bytes = if read.is_over_rows { layout.offset(0, layout.format.line()) } else { 16 };
    let low = (layout.offset(row, channel) >> 4) | (leading_bytes >> 4) << 16;
    // The stride between groups of eight rows, and the code of the 128-byte swizzle.
    let high = layout.offset(8, 0) >> 4 | 1 << 30;
    format!("add.u32 low, {input}, {low}; mov.b64 {name}, {{low, {high}}}; ")
}

/// One instruction for each step. `operands` gives what precedes it, its two operands, and its flags.
fn text(product: Product, format: Format, operands: impl Fn(usize) -> [String; 3]) -> String {
    let (name, columns, result) = (format.name(), product.columns(), product.result.list());
    let steps = (0..product.depth / format.terms()).map(|step| {
        let [before, operands, flags] = operands(step);
        let add = u8::from(product.accumulate || step > 0);
        let (sums, options) = match format {
            Format::Int8 => ("s32", String::new()),
            Format::E4m3 => ("f32", ", 1, 1".into()),
            _ => ("f32", format!(", 1, 1, {flags}")),
        };
        let shape = format!("m64n{columns}k{}", format.terms());
        format!(
            "{before}wgmma.mma_async.sync.aligned.{shape}.{sums}.{name}.{name} {result}, {operands}, {add}{options}; "
        )
    });
    format!("{{ .reg .b32 low; .reg .b64 left, right; {} }}", steps.collect::<String>())
}

/// The address as a descriptor holds it.
#[cube]
fn descriptor_start(tile: Tile) -> u32 {
    (tile.address & 0x3ffff) >> 4
}

/// Starts a product of two tiles.
#[cube]
pub fn wgmma_tiles(#[comptime] product: Product, left: Tile, right: Tile) {
    intrinsic!(|scope| {
        let format = left.layout.format;
        let (a, b) = (Read::left(&left, format), Read::right(&right, format));
        let text = text(product, format, |step| {
            let before = describe(a, "left", "$0", step) + &describe(b, "right", "$1", step);
            [before, "left, right".into(), format!("{}, {}", u8::from(a.is_over_rows), u8::from(b.is_over_rows))]
        });
        run(scope, Effect::Memory, text, &[left, right].map(|tile| descriptor_start::expand(scope, tile).expand))
    })
}

/// Starts a product of registers and a tile.
#[cube]
pub fn wgmma_registers(#[comptime] product: Product, #[comptime] left: RegisterOperand, right: Tile) {
    intrinsic!(|scope| {
        let read = Read::right(&right, left.format);
        let text = text(product, left.format, |step| {
            let operands = format!("{}, right", left.registers.chunk(step, 4).list());
            [describe(read, "right", "$0", step), operands, u8::from(read.is_over_rows).to_string()]
        });
        run(scope, Effect::Memory, text, &[descriptor_start::expand(scope, right).expand])
    })
}

/// Opens a batch of products: orders them after this thread's accesses to their registers.
#[cube]
pub fn wgmma_fence() {
    intrinsic!(|scope| run(scope, Effect::Memory, "wgmma.fence.sync.aligned;", &[]))
}

/// Closes a batch of products.
#[cube]
pub fn wgmma_commit() {
    intrinsic!(|scope| run(scope, Effect::Memory, "wgmma.commit_group.sync.aligned;", &[]))
}

/// Waits for all batches but the `pending` latest. Until then, their registers are not to be touched.
#[cube]
pub fn wgmma_wait(#[comptime] pending: usize) {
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
