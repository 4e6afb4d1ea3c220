//! Loading the rows of an FP8 cache into a tile of wider values, with no shared memory beside the tile.
//!
//! A unit copies the codes of a piece into the first chunk of the place that the piece will take, and its row's scale
//! into the second. Once its own copies have arrived it widens them there, so units need no barrier in between.

use crate::{
    geometry::{Pages, RowRange},
    launch::{Real, View, real},
    problem::PIECE,
    tile::{Format, Registers, Tile, TileLayout, ptx},
};
use cubecl::prelude::*;

/// The pieces that a unit loads before it stores any.
const BURST: usize = 4;

/// Where a unit holds the codes of those.
pub fn piece_registers() -> Registers {
    Registers::new("piece", 4 * BURST)
}

/// How so many neighbouring `units` share out a tile. Each takes the same piece of all lines of its rows.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Sharing {
    pub layout: TileLayout,
    pub units: usize,
}

impl Sharing {
    /// The units of one row.
    fn across(self) -> usize {
        self.layout.format.line() / PIECE
    }

    /// The rows that all units take in one round.
    fn down(self) -> usize {
        self.units / self.across()
    }

    fn rounds(self) -> usize {
        self.layout.rows.div_ceil(self.down())
    }
}

/// This unit's first row, and its first channel.
#[cube]
fn own_corner(#[comptime] sharing: Sharing) -> (u32, u32) {
    let (unit, across) = (UNIT_POS_X % comptime!(sharing.units as u32), comptime!(sharing.across() as u32));
    (unit / across, unit % across * comptime!(PIECE as u32))
}

/// Whether the tile has this unit's piece of a `line` in a `round`.
#[cube]
fn has_piece(#[comptime] sharing: Sharing, #[comptime] round: usize, #[comptime] line: usize) -> bool {
    let (row, channel) = own_corner(sharing);
    let rows = comptime!(sharing.layout.rows - round * sharing.down());
    let channels = comptime!(sharing.layout.channels - line * sharing.layout.format.line());
    (comptime!(rows >= sharing.down()) || row < comptime!(rows as u32))
        && (comptime!(channels >= sharing.layout.format.line()) || channel < comptime!(channels as u32))
}

#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
struct PagedRow {
    page: i32,
    row: i32,
    exists: bool,
}

/// Where the rows of a tile lie that one unit copies.
#[derive(CubeType)]
pub struct Fp8Rows {
    rows: Sequence<PagedRow>,
    head: i32,
    #[cube(comptime)]
    sharing: Sharing,
}

#[cube]
impl Fp8Rows {
    /// It has none unless the `pages` are those of an FP8 cache. `keys` may start before the first.
    pub fn locate(pages: &Pages, keys: RowRange, #[comptime] sharing: Sharing) -> Fp8Rows {
        let mut rows = Sequence::<PagedRow>::new();
        if pages.is_fp8() {
            #[unroll]
            for round in 0..comptime!(sharing.rounds()) {
                let key = keys.first + own_corner(sharing).0 as i32 + comptime!((round * sharing.down()) as i32);
                let (page, row) = pages.locate(max(keys.batch, 0i32), max(key, 0i32));
                rows.push(PagedRow { page, row, exists: key >= 0 && key < keys.end });
            }
        }
        Fp8Rows { rows, head: keys.head, sharing }
    }

    /// Starts to copy the keys (`side` 0) or values from channel `first` on, if they are `wanted`. What does not exist
    /// arrives as zeros.
    pub fn copy(
        &self,
        codes: &View,
        pages: &Pages,
        #[comptime] side: usize,
        #[comptime] first: usize,
        to: Tile,
        wanted: bool,
    ) {
        let (sharing, format) = (comptime!(self.sharing), comptime!(to.layout.format));
        let (row, channel) = own_corner(sharing);
        let own = to.from(row, channel);
        #[unroll]
        for round in 0..self.rows.len() {
            let (at, done) = (&self.rows[round], comptime!(round * sharing.down()));
            let from = codes.address(at.page, self.head, at.row, channel);
            #[unroll]
            for line in 0..comptime!(to.layout.lines()) {
                let skipped = comptime!(first + line * format.line());
                ptx::cp_async_if(
                    wanted && has_piece(sharing, round, line),
                    own.at(done, comptime!(line * format.line())),
                    from + comptime!(skipped as u64),
                    at.exists && codes.has(channel + comptime!(skipped as u32)),
                    comptime!(ptx::Fetch::Line),
                );
            }
            let scale = pages.scales.address(at.page, self.head, at.row, comptime!(side as u32));
            let is_copied = wanted && has_piece(sharing, round, 0usize);
            ptx::cp_async_word_if(is_copied, own.at(done, comptime!(format.chunk())), scale, at.exists);
        }
    }
}

/// Replaces the codes at `own`, which have been loaded into `piece`, with their values. f32 takes the way through bf16, which holds them exactly.
#[cube]
fn widen_piece(
    own: Tile,
    factors: u32,
    #[comptime] piece: Registers,
    #[comptime] row: usize,
    #[comptime] channel: usize,
) {
    let format = comptime!(own.layout.format);
    let through = comptime!(if format == Format::F32 { Format::Bf16 } else { format });
    let mut words = Sequence::<u32>::new();
    #[unroll]
    for pair in 0..8usize {
        let values = ptx::widen(ptx::get::<u32>(piece, comptime!(pair % 4)), comptime!(pair >= 4), factors, through);
        if comptime!(format == Format::F32) {
            words.push(values << 16);
            words.push(values & 0xffff_0000u32);
        } else {
            words.push(values);
        }
    }
    #[unroll]
    for chunk in 0..comptime!(PIECE / format.chunk()) {
        #[unroll]
        for word in 0..4usize {
            ptx::set::<u32>(piece, word, words[comptime!(4 * chunk + word)]);
        }
        ptx::store_shared_registers(own.at(row, comptime!(channel + chunk * format.chunk())), piece);
    }
}

/// Finishes an [`Fp8Rows::copy`] by so many `units`, once this unit's copies have arrived.
#[cube]
pub fn widen_tile(tile: Tile, #[comptime] units: usize) {
    let (sharing, format) = (comptime!(Sharing { layout: tile.layout, units }), comptime!(tile.layout.format));
    let (row, channel) = own_corner(sharing);
    let own = tile.from(row, channel);
    let (lines, through) =
        (comptime!(tile.layout.lines()), comptime!(if format == Format::F32 { Format::Bf16 } else { format }));
    let mut factors = Sequence::<u32>::new();
    #[unroll]
    for round in 0..comptime!(sharing.rounds()) {
        let mut scale = real(0.0);
        if has_piece(sharing, round, 0usize) {
            scale = ptx::load_shared::<Real>(own.at(comptime!(round * sharing.down()), comptime!(format.chunk())));
        }
        factors.push(ptx::factors(scale, scale, through));
    }
    #[unroll]
    for burst in 0..comptime!((sharing.rounds() * lines).div_ceil(BURST)) {
        #[unroll]
        for stores in 0..2usize {
            #[unroll]
            for number in comptime!(burst * BURST)..comptime!((sharing.rounds() * lines).min((burst + 1) * BURST)) {
                let (round, line) = (comptime!(number / lines), comptime!(number % lines));
                let (row, channel) = (comptime!(round * sharing.down()), comptime!(line * format.line()));
                let piece = comptime!(piece_registers().chunk(number % BURST, 4));
                if has_piece(sharing, round, line) {
                    if comptime!(stores == 0) {
                        ptx::load_shared_registers(piece, own.at(row, channel));
                    } else {
                        widen_piece(own, factors[round], piece, row, channel);
                    }
                }
            }
        }
    }
}
