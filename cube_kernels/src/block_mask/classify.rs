//! Classifying the cells of a mask rule: does it keep anything there, and does it hide anything?

use crate::{
    algorithm::{Round, rounds_for},
    geometry::{CELL, Job, KernelParams, Segment},
    launch::{Binding, Buffer, DeviceTensor, Spec},
    rule::{Exact, Site, Use, keep_bounds},
    tile::Fragment,
};
use cubecl::{ir::UIntKind, prelude::*};

pub(super) const KEEPS: u32 = 1;
pub(super) const HIDES: u32 = 2;
/// A class takes a byte, but not every runtime can store one: a cube writes a whole word.
const CELLS_PER_WORD: usize = 4;
/// A unit evaluates a square of this side at a time, sharing its loads along rows and columns.
const PATCH: usize = 8;
pub(super) const PATCHES: usize = (CELL / PATCH).pow(2);

/// The classes, as `[batch, heads, query cells, words]`.
#[derive(CubeType, CubeLaunch)]
pub(super) struct Cells {
    words: Buffer,
    /// One if the mask is the same for all.
    pub batch: usize,
    pub heads: usize,
    rows: usize,
    words_per_row: usize,
}

impl Cells {
    pub fn bind(words: Binding, tensor: &DeviceTensor) -> CellsLaunch {
        let [batch, heads, rows, words_per_row] = [0, 1, 2, 3].map(|axis| tensor.shape[axis]);
        CellsLaunch { words, batch, heads, rows, words_per_row }
    }
}

#[cube]
impl Cells {
    /// `matrix` counts the batch entries and heads that the mask tells apart.
    pub fn class(&self, matrix: usize, query_cell: usize, key_cell: usize) -> u32 {
        let word =
            self.words.load::<u32>((matrix * self.rows + query_cell) * self.words_per_row + key_cell / CELLS_PER_WORD);
        (word >> (key_cell % CELLS_PER_WORD * 8) as u32) & (KEEPS | HIDES)
    }
}

#[derive(CubeType, CubeLaunch)]
struct Args {
    params: KernelParams,
    cells: Cells,
}

/// The class of the pairs of one patch that exist and lie in the band.
#[cube]
fn patch_class(segment: Segment, site: &Site, query: i32, key: i32, keys: i32) -> u32 {
    let fragment = comptime!(Fragment::dense(PATCH, PATCH, false));
    let here = site.at(query, false).at(key, true);
    let rounds = rounds_for(&here, comptime!(Use::Keep), fragment);
    let mut class = 0u32;
    if comptime!(rounds.is_loop()) {
        for number in 0..here.unknown(comptime!(rounds.count())) {
            let round = Round::new(&here, (query, key), number, rounds);
            let (query, key) = (query + round.row as i32, key + round.column as i32);
            class |= block_class(segment, &round.site, query, key, keys, rounds.each);
        }
    } else {
        class = block_class(segment, &here, query, key, keys, fragment);
    }
    class
}

/// The same, of the rows and columns of `block` from `site` on.
#[cube]
fn block_class(segment: Segment, site: &Site, query: i32, key: i32, keys: i32, #[comptime] block: Fragment) -> u32 {
    let mut kept = 0u32;
    let mut hidden = 0u32;
    #[unroll]
    for row in 0..block.rows {
        let row = comptime!(row as i32);
        let first = query + row + segment.lowest - key;
        let end = select(query + row < segment.queries, min(query + row + segment.highest + 1, keys) - key, first);
        let counted = columns_before(min(end, comptime!(block.columns as i32))) & (columns_before(first) ^ u32::MAX);
        let mut bits = 0u32;
        #[unroll]
        for column in 0..block.columns {
            bits |= select(site.keep(comptime!((row, column as i32))), comptime!(1u32 << column), 0u32);
        }
        kept |= counted & bits;
        hidden |= counted & (bits ^ u32::MAX);
    }
    select(kept != 0, KEEPS, 0u32) | select(hidden != 0, HIDES, 0u32)
}

/// A bit for each column of a patch that lies before `end`.
#[cube]
fn columns_before(end: i32) -> u32 {
    (1u32 << min(max(end, 0i32), comptime!(PATCH as i32)) as u32) - 1
}

/// This unit's share of the class of one cell.
#[cube]
pub(super) fn cell_class(segment: Segment, site: &Site, query: i32, key: i32, #[comptime] units: usize) -> u32 {
    let keys = site.key_limit(segment.keys);
    let reach = comptime!(CELL as i32 - 1);
    let mut class = 0u32;
    if key < keys && key + reach - query >= segment.lowest && key - query - reach <= segment.highest {
        let bounds = keep_bounds(&site.at(query, false).at(key, true), CELL);
        if bounds.low == bounds.high {
            class = select(bounds.low == 1, KEEPS, HIDES);
        } else {
            let side = comptime!((CELL / PATCH) as i32);
            for patch in range_stepped(UNIT_POS as i32, comptime!(side * side), comptime!(units as i32)) {
                let step = comptime!(PATCH as i32);
                class |= patch_class(segment, site, query + patch / side * step, key + patch % side * step, keys);
            }
        }
    }
    class
}

#[cube]
fn kernel(args: &Args, #[comptime] units: usize) {
    let cells = &args.cells;
    let row = CUBE_POS / cells.words_per_row;
    let matrix = row / cells.rows;
    if matrix < cells.batch * cells.heads {
        let segment = args.params.dense((matrix / cells.heads) as i32);
        let site = args.params.site::<Exact>(segment, (matrix % cells.heads) as i32);
        let query = (row % cells.rows * CELL) as i32;
        let mut word = 0u32;
        for cell in 0..CELLS_PER_WORD {
            let key = ((CUBE_POS % cells.words_per_row * CELLS_PER_WORD + cell) * CELL) as i32;
            word |= cell_class(segment, &site, query, key, units) << (cell * 8) as u32;
        }
        let mut shares = Shared::<[u32]>::new_slice(units);
        shares[UNIT_POS as usize] = word;
        sync_cube();
        if UNIT_POS == 0 {
            #[unroll]
            for unit in 1..units {
                word |= shares[unit];
            }
            cells.words.store::<u32>(CUBE_POS, word);
        }
    }
}

/// Classifies a mask that tells apart `matrices`, as `[batch, heads]`.
pub(super) fn classify(job: Job<'_>, matrices: [usize; 2]) -> DeviceTensor {
    let Job { launcher, problem, .. } = job;
    let shape =
        [matrices[0], matrices[1], problem.queries.div_ceil(CELL), problem.keys.div_ceil(CELL * CELLS_PER_WORD)];
    let cells = launcher.empty(&shape, ElemType::UInt(UIntKind::U32));
    launcher.address([&cells]);
    let units = launcher.hardware.units_per_cube(PATCHES);
    let spec = Spec { name: "attention_classify_cells", units, cubes: cells.len() };
    let args = ArgsLaunch { params: job.params(), cells: Cells::bind(Binding::write(&cells), &cells) };
    launcher.launch::<Args, usize>(spec, kernel::expand, args, units);
    cells
}
