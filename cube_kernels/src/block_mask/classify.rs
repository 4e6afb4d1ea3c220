//! Classifying the cells of a dense call's mask rule: does it keep anything there, and does it hide anything?
//!
//! ```text
//! each cube takes a run of cells in a row:
//!     each unit bounds the rule over one cell
//!     all units evaluate each cell that is left open, and store its bits if it is cut
//! ```

use super::patch::{PATCH, PATCHES, Patch, UNKNOWN, bounded_class, evaluated_class, union};
use crate::{
    geometry::{CELL, Job, KernelParams, Segment},
    launch::{Binding, Buffer, Built, COUNTER, DeviceTensor, Spec},
    rule::{Exact, Site},
    schedule::{CLASS_BITS, EVALUATES, HIDES, KEEPS, ROW_WORDS, SLOT_WORDS},
    tile::ptx,
};
use cubecl::prelude::*;

/// A class takes a byte, but not every runtime can store one: a unit writes a whole word.
const CELLS_PER_WORD: usize = 4;
/// The pool of a mask's bits has at most this many slots, which makes 32 MiB.
const MOST_SLOTS: usize = 1 << 15;
/// With more cells, a mask gets no bits: their table would take over 64 MiB.
const MOST_CELLS_WITH_BITS: usize = 1 << 24;

/// What [`classify`] finds.
#[derive(Debug, Clone)]
pub(super) struct Classified {
    pub classes: DeviceTensor,
    /// The host side of [`MaskBits`].
    pub bits: Option<[DeviceTensor; 2]>,
}

impl Built for Classified {
    fn tensors(&self) -> impl Iterator<Item = &DeviceTensor> {
        [&self.classes].into_iter()
    }
}

/// The classes, as `[batch, heads, query cells, words]`.
#[derive(CubeType, CubeLaunch)]
pub(super) struct Cells {
    words: Buffer,
    /// One if the mask is the same for all.
    batch: usize,
    heads: usize,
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
        (word >> (key_cell % CELLS_PER_WORD * 8) as u32) & (KEEPS | HIDES | EVALUATES)
    }
}

/// Where [`MaskBits`] are written.
#[derive(CubeType, CubeLaunch)]
struct Bits {
    cells: Buffer,
    pool: Buffer,
    /// The slots that have been asked for.
    taken: Buffer,
    slots: u32,
}

#[derive(CubeType, CubeLaunch)]
struct Args {
    params: KernelParams,
    cells: Cells,
    bits: ComptimeOption<Bits>,
    key_cells: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct Shape {
    units: usize,
    /// The cells of a cube.
    run: usize,
    has_bits: bool,
}

#[cube]
impl Bits {
    /// Evaluates the cell that starts at `first`, and gives its word. There is a unit for each of its patches, and so
    /// for each of its rows and columns.
    fn evaluate(&self, segment: Segment, site: &Site, first: (i32, i32)) -> u32 {
        let (unit, patch) = (UNIT_POS as usize, Patch::new(segment, site, first, UNIT_POS));
        let mut words = Shared::<[u32]>::new_slice(comptime!(2 * PATCHES + 1));
        words[2 * unit] = patch.kept[0usize];
        words[2 * unit + 1] = patch.kept[1usize];
        let mut cell = union(patch.class, PATCHES);
        if cell == UNKNOWN {
            if unit == 0 {
                words[comptime!(2 * PATCHES)] = ptx::atomic_increment(ptx::address_of(&self.taken), u32::MAX, false);
            }
            sync_cube();
            let slot = words[comptime!(2 * PATCHES)];
            if slot < self.slots {
                let (block, line) = (unit / PATCH, UNIT_POS % comptime!(PATCH as u32));
                #[unroll]
                for word in 0..ROW_WORDS {
                    let mut row = 0u32;
                    let mut column = 0u32;
                    #[unroll]
                    for byte in 0..4usize {
                        let (other, place) = (comptime!(4 * word + byte), comptime!(8 * byte as u32));
                        row |=
                            (words[2 * (block * PATCH + other) + line as usize / 4] >> (line % 4 * 8) & 255) << place;
                        #[unroll]
                        for half in 0..2usize {
                            // The product gathers one bit of each byte into the top byte.
                            let spread = words[2 * (other * PATCH + block) + half] >> line & 0x0101_0101u32;
                            column |= ((spread * 0x0102_0408u32) >> 24u32) << comptime!(place + 4 * half as u32);
                        }
                    }
                    let own = slot as usize * SLOT_WORDS + unit * ROW_WORDS + word;
                    self.pool.store::<u32>(own, row);
                    self.pool.store::<u32>(own + comptime!(SLOT_WORDS / 2), column);
                }
            }
            cell |= select(slot < self.slots, slot << CLASS_BITS, EVALUATES);
            // The next cell overwrites the patches.
            sync_cube();
        }
        cell
    }
}

#[cube]
fn kernel(args: &Args, #[comptime] shape: Shape) {
    let (cells, runs) = (&args.cells, args.key_cells.div_ceil(shape.run));
    let (row, first_cell) = (CUBE_POS / runs, CUBE_POS % runs * shape.run);
    let matrix = row / cells.rows;
    if matrix < cells.batch * cells.heads {
        let segment = args.params.dense((matrix / cells.heads) as i32);
        let site = args.params.site::<Exact>(segment, (matrix % cells.heads) as i32);
        let (query, side) = ((row % cells.rows * CELL) as i32, comptime!(CELL as i32));
        let mut found = Shared::<[u32]>::new_slice(shape.run);
        for cell in range_stepped(UNIT_POS as usize, shape.run, shape.units) {
            found[cell] = bounded_class(segment, &site, (query, ((first_cell + cell) * CELL) as i32), side, side);
        }
        sync_cube();
        for cell in 0..shape.run {
            if workgroup_uniform_load(&found[cell]) == UNKNOWN {
                let first = (query, ((first_cell + cell) * CELL) as i32);
                #[comptime]
                let word = match &args.bits {
                    ComptimeOption::Some(bits) => bits.evaluate(segment, &site, first),
                    ComptimeOption::None => union(evaluated_class(segment, &site, first, shape.units), shape.units),
                };
                if UNIT_POS == 0 {
                    found[cell] = word;
                }
            }
        }
        sync_cube();
        store(args, &found, row, first_cell, shape);
    }
}

#[cube]
fn store(args: &Args, found: &[u32], row: usize, first_cell: usize, #[comptime] shape: Shape) {
    let has_bits = comptime!(shape.has_bits);
    for first in range_stepped(UNIT_POS as usize * CELLS_PER_WORD, shape.run, comptime!(shape.units * CELLS_PER_WORD)) {
        if first_cell + first < args.key_cells {
            let mut word = 0u32;
            #[unroll]
            for cell in 0..CELLS_PER_WORD {
                let mut class = found[first + cell] & (KEEPS | HIDES | EVALUATES);
                if comptime!(!has_bits) {
                    class |= select(class & HIDES != 0, EVALUATES, 0u32);
                }
                word |= class << comptime!(cell as u32 * 8);
            }
            args.cells.words.store::<u32>(row * args.cells.words_per_row + (first_cell + first) / CELLS_PER_WORD, word);
        }
    }
    #[comptime]
    if let ComptimeOption::Some(bits) = &args.bits {
        if (UNIT_POS as usize) < shape.run && first_cell + (UNIT_POS as usize) < args.key_cells {
            bits.cells.store::<u32>(row * args.key_cells + first_cell + UNIT_POS as usize, found[UNIT_POS as usize]);
        }
    }
}

/// Classifies a mask that tells apart `matrices`, as `[batch, heads]`. It gets bits if the kernels `take_bits` and
/// they pay. A key limit would move tiles off their words.
pub(super) fn classify(job: Job<'_>, [batch, heads]: [usize; 2], take_bits: bool) -> Classified {
    let Job { launcher, problem, rule, .. } = job;
    let [rows, key_cells] = [problem.queries, problem.keys].map(|length| length.div_ceil(CELL));
    let classes = launcher.empty(&[batch, heads, rows, key_cells.div_ceil(CELLS_PER_WORD)], COUNTER);
    launcher.address([&classes]);
    let count = batch * heads * rows * key_cells;
    let has_bits = take_bits && count <= MOST_CELLS_WITH_BITS && rule.key_limit.is_none() && rule.has_costly_mask();
    let slots = count.min(MOST_SLOTS);
    let bits = has_bits.then(|| {
        [&[batch, heads, rows, key_cells][..], &[slots, SLOT_WORDS]].map(|shape| launcher.empty(shape, COUNTER))
    });
    let written = bits.as_ref().map(|[cells, pool]| BitsLaunch {
        cells: Binding::write(cells),
        pool: Binding::write(pool),
        taken: Binding::write(&launcher.zeros(&[1], COUNTER)),
        slots: slots as u32,
    });
    // Where every cell is evaluated, short runs spread the work.
    let shape = Shape {
        units: launcher.hardware.units_per_cube(PATCHES),
        run: if rule.has_bounded_mask() { PATCHES } else { CELLS_PER_WORD },
        has_bits,
    };
    let cubes = batch * heads * rows * key_cells.div_ceil(shape.run);
    let cells = Cells::bind(Binding::write(&classes), &classes);
    let args = ArgsLaunch { params: job.params(), cells, bits: written.into(), key_cells };
    launcher.launch::<Args, Shape>(
        Spec { name: "attention_classify_cells", units: shape.units, cubes },
        kernel::expand,
        args,
        shape,
    );
    Classified { classes, bits }
}
