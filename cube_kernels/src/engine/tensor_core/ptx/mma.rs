//! Matrix products on the tensor cores, by one warp.
//!
//! An instruction multiplies a *strip* of 16 rows by an *octet* of 8 columns, over 32 bytes of terms.
//! A result's registers go by octet, then by strip, then by the four that a lane has of each.
//!
//! There is no transposing load for TF32, and a lane holds columns `2t` and `2t + 1` of a result where
//! an operand wants terms `t` and `t + 4`. The order of a sum's terms is free, though. So wherever the
//! right side is summed over its rows, both sides read `2t` and `2t + 1` for those two.

use super::{Effect, Registers, run};
use crate::plan::Operand;
use cubecl::{intrinsic, prelude::*};

const STEP_BYTES: usize = 32;

/// A tile whose pitch is a multiple of this is *swizzled*: in each such line of row `r`, the 16 bytes number `i` lie
/// at place `i ^ r % 8`. The tile must start at a multiple of it.
const LINE_BYTES: usize = 128;

/// The offset of a row's `byte` in a tile.
#[cube]
pub fn place_in_tile(row: u32, byte: u32, #[comptime] pitch: u32) -> u32 {
    row * pitch + if comptime!(is_swizzled(pitch as usize)) { byte ^ (row % 8 * 16) } else { byte }
}

fn is_swizzled(pitch: usize) -> bool {
    pitch.is_multiple_of(LINE_BYTES)
}

/// How a product reads a row-major tile in shared memory, whose rows are `pitch` bytes apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Read {
    /// It sums over the tile's channels.
    OverChannels { pitch: usize },
    /// It sums over the tile's rows.
    OverRows { pitch: usize },
}

/// A product into `result`, with `depth` terms in each sum.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct WarpProduct {
    pub operand: Operand,
    pub result: Registers,
    pub strips: usize,
    pub depth: usize,
    /// Adds to what `result` holds.
    pub accumulate: bool,
    pub right: Read,
}

/// Where in a tile each lane starts to read, in bytes.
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
}

#[cube]
fn lane_address(tile: u32, #[comptime] start: Start, #[comptime] pitch: u32) -> u32 {
    let lane = UNIT_POS_X % 32;
    match start {
        Start::BlocksDown => tile + place_in_tile(lane % 16, lane / 16 * 16, pitch),
        Start::BlocksAcross => tile + place_in_tile(lane / 16 * 8 + lane % 8, lane / 8 % 2 * 16, pitch),
        Start::PairInRow => tile + place_in_tile(lane / 4, lane % 4 * 8, pitch),
        Start::PairOfRows => tile + place_in_tile(lane % 4 * 2, lane / 4 * 4, pitch),
    }
}

/// The operand that holds a lane's start in a tile, and the tile's pitch.
type Tile = (&'static str, usize);

/// A `load` from `offset` past a lane's start, as if the tile were not swizzled. Neither the offset's row nor its
/// byte has a bit in common with the start's.
fn load_at(load: String, (start, pitch): Tile, offset: usize) -> String {
    if !is_swizzled(pitch) {
        return format!("{load}, [{start}+{offset}]; ");
    }
    let (lines, flipped) = (offset / LINE_BYTES * LINE_BYTES, (offset % LINE_BYTES) ^ (offset / pitch % 8 * 16));
    format!("xor.b32 at, {start}, {flipped}; {load}, [at+{lines}]; ")
}

fn load_blocks(into: &[String], transposed: bool, tile: Tile, offset: usize) -> String {
    let (count, how, into) = (into.len(), if transposed { ".trans" } else { "" }, into.join(","));
    load_at(format!("ldmatrix.sync.aligned.m8n8.x{count}{how}.shared.b16 {{{into}}}"), tile, offset)
}

fn load_words(into: &[String], tile: Tile, offsets: impl IntoIterator<Item = usize>) -> String {
    into.iter().zip(offsets).map(|(word, offset)| load_at(format!("ld.shared.b32 {word}"), tile, offset)).collect()
}

impl WarpProduct {
    fn is_tf32(self) -> bool {
        self.operand == Operand::Tf32
    }

    /// The terms that one instruction sums.
    fn terms(self) -> usize {
        STEP_BYTES / self.operand.size()
    }

    fn rounded(self, loads: String, words: &[String]) -> String {
        let rounded = words.iter().filter(|_| self.is_tf32());
        loads + &rounded.map(|word| format!("cvt.rna.tf32.f32 {word}, {word}; ")).collect::<String>()
    }

    fn left_start(self, left: Read) -> (Start, usize) {
        match (left, self.right) {
            (Read::OverChannels { pitch }, Read::OverRows { .. }) if self.is_tf32() => (Start::PairInRow, pitch),
            (Read::OverChannels { pitch }, _) => (Start::BlocksDown, pitch),
            (Read::OverRows { .. }, Read::OverChannels { .. }) => unreachable!("no kernel needs this product"),
            (Read::OverRows { pitch }, _) => {
                (if self.is_tf32() { Start::PairOfRows } else { Start::BlocksAcross }, pitch)
            }
        }
    }

    fn right_start(self) -> (Start, usize) {
        match self.right {
            Read::OverChannels { pitch } => (Start::BlocksAcross, pitch),
            Read::OverRows { pitch } => (if self.is_tf32() { Start::PairOfRows } else { Start::BlocksDown }, pitch),
        }
    }

    /// Loads one strip of the left side, from the address in `$1`.
    fn load_left(self, left: Read, step: usize, strip: usize, into: &[String; 4]) -> String {
        let (start, pitch) = self.left_start(left);
        let offset = match left {
            Read::OverChannels { .. } => strip * 16 * pitch + step * STEP_BYTES,
            Read::OverRows { .. } => step * self.terms() * pitch + strip * 16 * self.operand.size(),
        };
        let loads = match start {
            Start::BlocksDown | Start::BlocksAcross => {
                load_blocks(into, start == Start::BlocksAcross, ("$1", pitch), offset)
            }
            Start::PairInRow => {
                load_words(into, ("$1", pitch), [0, 8 * pitch, 4, 8 * pitch + 4].map(|word| offset + word))
            }
            Start::PairOfRows => load_words(into, ("$1", pitch), [0, 32, pitch, pitch + 32].map(|word| offset + word)),
        };
        self.rounded(loads, into)
    }

    /// Loads one or two octets of the right side, from the address in `$0`.
    fn load_right(self, step: usize, octet: usize, into: &[String]) -> String {
        let loads = match self.right {
            Read::OverChannels { pitch } => {
                load_blocks(into, false, ("$0", pitch), octet * 8 * pitch + step * STEP_BYTES)
            }
            Read::OverRows { pitch } => {
                let offset = step * self.terms() * pitch + octet * 8 * self.operand.size();
                match self.is_tf32() {
                    true => load_words(into, ("$0", pitch), [0, pitch, 32, pitch + 32].map(|word| offset + word)),
                    false => load_blocks(into, true, ("$0", pitch), offset),
                }
            }
        };
        self.rounded(loads, into)
    }

    /// The operand of one strip, among registers that were rounded from a result.
    fn held_left(self, left: Registers, step: usize, strip: usize) -> [String; 4] {
        let first = step * 4 * self.strips;
        let places = match self.is_tf32() {
            true => [0, 2, 1, 3].map(|place| 4 * strip + place),
            false => [0, 1, 2 * self.strips, 2 * self.strips + 1].map(|place| 2 * strip + place),
        };
        places.map(|place| left.one(first + place))
    }

    /// `left` gives, for a step and a strip, the instructions that load its operand and the registers.
    fn text(self, left: impl Fn(usize, usize) -> (String, [String; 4])) -> String {
        let (name, terms, octets) = (self.operand.name(), self.terms(), self.result.len / (4 * self.strips));
        let mut text = format!("{{ .reg .b32 zero, at, left<{}>, right<4>; mov.b32 zero, 0; ", 4 * self.strips);
        for step in 0..self.depth / terms {
            let (loads, lefts): (String, Vec<_>) = (0..self.strips).map(|strip| left(step, strip)).unzip();
            text += &loads;
            for first in (0..octets).step_by(2) {
                let rights: Vec<_> = (0..2 * (octets - first).min(2)).map(|word| format!("right{word}")).collect();
                text += &self.load_right(step, first, &rights);
                for (octet, right) in (first..).zip(rights.chunks(2)) {
                    for (strip, left) in lefts.iter().enumerate() {
                        let result = self.result.chunk(octet * self.strips + strip, 4).list();
                        let sum = if self.accumulate || step > 0 { &result } else { "{zero,zero,zero,zero}" };
                        text += &format!(
                            "mma.sync.aligned.m16n8k{terms}.row.col.f32.{name}.{name}.f32 {result}, {{{}}}, {{{}}}, {sum}; ",
                            left.join(","),
                            right.join(",")
                        );
                    }
                }
            }
        }
        text + "}"
    }
}

/// The product of two tiles in shared memory.
#[cube]
pub fn warp_multiply_tiles(#[comptime] product: WarpProduct, left: u32, #[comptime] read: Read, right: u32) {
    intrinsic!(|scope| {
        let text = product.text(|step, strip| {
            let into = [0, 1, 2, 3].map(|word| format!("left{}", 4 * strip + word));
            (product.load_left(read, step, strip, &into), into)
        });
        let addresses = [(right, product.right_start()), (left, product.left_start(read))]
            .map(|(tile, (start, pitch))| lane_address::expand(scope, tile, start, pitch as u32).expand);
        run(scope, Effect::Memory, text, &addresses)
    })
}

/// The product of rounded registers and a tile in shared memory, which is summed over its rows.
#[cube]
pub fn warp_multiply_registers(#[comptime] product: WarpProduct, #[comptime] left: Registers, right: u32) {
    intrinsic!(|scope| {
        let text = product.text(|step, strip| (String::new(), product.held_left(left, step, strip)));
        let (start, pitch) = product.right_start();
        run(scope, Effect::Memory, text, &[lane_address::expand(scope, right, start, pitch as u32).expand])
    })
}
