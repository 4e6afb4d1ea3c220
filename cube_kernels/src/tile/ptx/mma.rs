//! `mma.sync`: matrix products by one warp.
//!
//! An instruction multiplies a *strip* of 16 rows by an *octet* of 8 columns, over 32 bytes of terms.
//! A result's registers go by octet, then by strip, then by the four that a lane has of each.
//!
//! There is no transposing load for TF32, and a lane holds columns `2t` and `2t + 1` of a result where
//! an operand wants terms `t` and `t + 4`. The order of a sum's terms is free, though. So wherever the
//! right side is summed over its rows, both sides read `2t` and `2t + 1` for those two.
//!
//! Beside a 16-bit left operand, the right one may be the rows of an FP8 cache, which are widened on their way.

use super::{
    eight_bit::{factor_registers, widening_text},
    product::{Product, Read, RegisterOperand},
    registers::{Registers, clear},
};
use crate::{
    launch::{Effect, run},
    tile::{layout::Format, view::Tile},
};
use cubecl::{intrinsic, prelude::*};

/// Where in a tile each lane starts to read.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Start {
    /// For `ldmatrix`, whose four blocks go down first.
    BlocksDown,
    /// For `ldmatrix`, whose four blocks go across first.
    BlocksAcross,
    /// At words `2t` and `2t + 1` of row `g`, for lane `4g + t`.
    PairInRow,
    /// At word `g` of rows `2t` and `2t + 1`.
    PairOfRows,
    /// For `ldmatrix` of two blocks of e4m3, one below the other.
    Codes,
}

#[cube]
fn lane_address(tile: Tile, #[comptime] start: Start) -> u32 {
    let (lane, chunk) = (UNIT_POS_X % 32, comptime!(tile.layout.format.chunk() as u32));
    match start {
        Start::BlocksDown => tile.from(lane % 16, lane / 16 * chunk).address,
        Start::BlocksAcross => tile.from(lane / 16 * 8 + lane % 8, lane / 8 % 2 * chunk).address,
        Start::Codes => tile.from(lane % 16, 0u32).address,
        Start::PairInRow => tile.from(lane / 4, lane % 4 * 2).address,
        Start::PairOfRows => tile.from(lane % 4 * 2, lane / 4).address,
    }
}

/// An operand in shared memory, as the text of a product loads it.
#[derive(Clone, Copy)]
struct Loader {
    read: Read,
    start: Start,
    /// The input that holds the lane's start.
    input: &'static str,
    /// For TF32, the rows and channels by which the words of a load lie past its first.
    words: [(usize, usize); 4],
}

impl Loader {
    fn left(read: Read, right: Read) -> Self {
        let (start, words) = match (read.layout.format == Format::F32, read.is_over_rows, right.is_over_rows) {
            (_, true, false) => unreachable!("no kernel needs this product"),
            (true, true, true) => (Start::PairOfRows, [(0, 0), (0, 8), (1, 0), (1, 8)]),
            (true, false, true) => (Start::PairInRow, [(0, 0), (8, 0), (0, 1), (8, 1)]),
            (false, true, true) => (Start::BlocksAcross, Default::default()),
            (_, false, _) => (Start::BlocksDown, Default::default()),
        };
        Self { read, start, input: "$1", words }
    }

    fn right(read: Read) -> Self {
        let over_rows = if read.layout.format == Format::F32 { Start::PairOfRows } else { Start::BlocksDown };
        let start = match read.layout.format {
            Format::E4m3 => Start::Codes,
            _ if read.is_over_rows => over_rows,
            _ => Start::BlocksAcross,
        };
        Self { read, start, input: "$0", words: [(0, 0), (1, 0), (0, 8), (1, 8)] }
    }

    /// Ends the instruction `load` with the address that lies `rows` and `channels` past the lane's start.
    fn load_at(self, load: String, rows: usize, channels: usize) -> String {
        let (input, (flipped, bytes)) = (self.input, self.read.layout.advance(rows, channels));
        match self.read.layout.is_swizzled() {
            true => format!("xor.b32 at, {input}, {flipped}; {load}, [at+{bytes}]; "),
            false => format!("{load}, [{input}+{bytes}]; "),
        }
    }

    /// As [`Self::load`], for two instructions whose operand is widened from e4m3 to `format`.
    fn load_widened(self, sum: usize, term: usize, into: &[String], format: Format) -> String {
        let ((row, channel), how) = (self.read.place(sum, term), if self.read.is_over_rows { ".trans" } else { "" });
        let load = format!("ldmatrix.sync.aligned.m8n8.x2{how}.shared.b16 {{codes0,codes1}}");
        let widened = into.iter().enumerate().map(|(word, into)| {
            let (block, half) = self.read.place(word / 2, word % 2);
            let factors = factor_registers(self.read.layout.rows).one(row / 8 + block);
            widening_text(into, &format!("codes{block}"), half == 1, &factors, format)
        });
        format!("{{ .reg .b32 codes<2>; {}{} }} ", self.load_at(load, row, channel), widened.collect::<String>())
    }

    /// Loads the operand of one or two instructions, whose first sum and first term are given.
    fn load(self, sum: usize, term: usize, into: &[String]) -> String {
        let (row, channel) = self.read.place(sum, term);
        let loads = if matches!(self.start, Start::BlocksDown | Start::BlocksAcross) {
            let (count, how, into) = (into.len(), if self.read.is_over_rows { ".trans" } else { "" }, into.join(","));
            self.load_at(format!("ldmatrix.sync.aligned.m8n8.x{count}{how}.shared.b16 {{{into}}}"), row, channel)
        } else {
            let words = into.iter().zip(self.words);
            words.map(|(word, at)| self.load_at(format!("ld.shared.b32 {word}"), row + at.0, channel + at.1)).collect()
        };
        let rounded = into.iter().filter(|_| self.read.layout.format == Format::F32);
        loads + &rounded.map(|word| format!("cvt.rna.tf32.f32 {word}, {word}; ")).collect::<String>()
    }
}

/// `left` gives, for a step and a strip, the instructions that load its operand and the registers that then hold it.
fn text(
    product: Product,
    format: Format,
    right: Loader,
    left: impl Fn(usize, usize) -> (String, [String; 4]),
) -> String {
    let strips = product.strips;
    let (name, terms, octets) = (format.name(), format.terms(), product.columns() / 8);
    let mut text = format!("{{ .reg .b32 zero, at, left<{}>, right<4>; mov.b32 zero, 0; ", 4 * strips);
    for step in 0..product.depth / terms {
        let (loads, lefts): (String, Vec<_>) = (0..strips).map(|strip| left(step, strip)).unzip();
        text += &loads;
        for first in (0..octets).step_by(2) {
            let rights: Vec<_> = (0..2 * (octets - first).min(2)).map(|word| format!("right{word}")).collect();
            text += &match right.start {
                Start::Codes => right.load_widened(first * 8, step * terms, &rights, format),
                _ => right.load(first * 8, step * terms, &rights),
            };
            for (octet, right) in (first..).zip(rights.chunks(2)) {
                for (strip, left) in lefts.iter().enumerate() {
                    let result = product.result.chunk(octet * strips + strip, 4).list();
                    let sum = if product.accumulate || step > 0 { &result } else { "{zero,zero,zero,zero}" };
                    let (left, right) = (left.join(","), right.join(","));
                    text += &format!(
                        "mma.sync.aligned.m16n8k{terms}.row.col.f32.{name}.{name}.f32 {result}, {{{left}}}, {{{right}}}, {sum}; "
                    );
                }
            }
        }
    }
    text + "}"
}

/// The product of two tiles.
#[cube]
pub fn mma_tiles(#[comptime] product: Product, left: Tile, right: Tile) {
    intrinsic!(|scope| {
        let (format, read) = (left.layout.format, Read::right(&right, left.layout.format));
        let (lefts, rights) = (Loader::left(Read::left(&left, format), read), Loader::right(read));
        let text = text(product, format, rights, |step, strip| {
            let into = [0, 1, 2, 3].map(|word| format!("left{}", 4 * strip + word));
            (lefts.load(strip * 16, step * format.terms(), &into), into)
        });
        let starts = [(right, rights.start), (left, lefts.start)];
        run(scope, Effect::Memory, text, &starts.map(|(tile, start)| lane_address::expand(scope, tile, start).expand))
    })
}

/// The product of registers and a tile that is not transposed.
#[cube]
pub fn mma_registers(#[comptime] product: Product, #[comptime] left: RegisterOperand, right: Tile) {
    intrinsic!(|scope| {
        let (rights, strips) = (Loader::right(Read::right(&right, left.format)), product.strips);
        let text = text(product, left.format, rights, |step, strip| {
            let places = match left.format {
                Format::F32 => [0, 2, 1, 3].map(|place| 4 * strip + place),
                _ => [0, 1, 2 * strips, 2 * strips + 1].map(|place| 2 * strip + place),
            };
            (String::new(), places.map(|place| left.registers.one(step * 4 * strips + place)))
        });
        run(scope, Effect::Memory, text, &[lane_address::expand(scope, right, rights.start).expand])
    })
}

/// One instruction on 16-bit operands that are plain words, whose result is the four registers `into`.
#[cube]
pub fn mma_words(#[comptime] into: Registers, left: &Sequence<u32>, right: (u32, u32), #[comptime] format: Format) {
    let (a, b, c, d) = (left[0usize], left[1usize], left[2usize], left[3usize]);
    let (low, high) = right;
    clear(into);
    intrinsic!(|scope| {
        let (name, sums) = (format.name(), into.list());
        let instruction = format!("mma.sync.aligned.m16n8k16.row.col.f32.{name}.{name}.f32");
        let text = format!("{instruction} {sums}, {{$0, $1, $2, $3}}, {{$4, $5}}, {sums};");
        run(scope, Effect::Ordered, text, &[a, b, c, d, low, high].map(|word| word.expand))
    })
}
