//! What a consumer does differently with [eight bits](super::quantize).
//!
//! Tensor cores sum e4m3 products in about 14 bits, and a long sum would lose its later terms. So they only sum one step,
//! a panel of channels at a time, and the unit adds that to O in f32.
//!
//! ```text
//! for each panel:  start T = P V;  wait for the one before;  O += T * scale for that one
//! ```

use super::args::{Args, Memory};
use crate::{
    algorithm::{Columns, Rows, Scale, Softmax},
    engine::{
        hopper::tiles::{ForwardTiles, HEADROOM, PANEL},
        tensor_core::{Warp, in_word, lane, piece_registers, write_rounded},
    },
    launch::{Real, real},
    problem::LARGEST_E4M3,
    tile::{Format, Product, RegisterOperand, Registers, ptx},
};
use cubecl::prelude::*;

/// The words of P that are computed while the step's maxima are still being found. More would take too many registers.
const EARLY_WORDS: usize = 2;

impl ForwardTiles {
    /// The sums of two panels of channels, which take turns.
    fn panel_sums(self) -> Registers {
        Registers::new("panel", PANEL)
    }

    /// Where the next P waits for the last `P V` to end.
    fn next_weights(self) -> RegisterOperand {
        if self.overlaps() { self.products().s.rounded("p_next", self.operands.v.format) } else { self.products().p }
    }

    /// Those of this file.
    pub(super) fn eight_bit_registers(self) -> Vec<Registers> {
        let all = [self.panel_sums()].into_iter().chain(self.overlaps().then(|| self.next_weights().registers));
        all.filter(|_| self.operands.has_eight_bits()).collect()
    }

    fn panel_product(self, panel: usize) -> Product {
        Product { result: self.panel_sums().chunk(panel % 2, PANEL / 2), accumulate: false, ..self.products().o }
    }
}

/// What a unit keeps for each of its two rows. It is not used without eight bits.
#[derive(CubeType)]
pub(super) struct RowScales {
    of_queries: Sequence<Real>,
    /// The unit's largest scores, which the softmax's maxima may lag behind.
    tops: Array<Real>,
}

#[cube]
impl RowScales {
    /// For the queries from `first` on.
    pub fn new(args: &Args, batch: i32, head: i32, first: i32) -> RowScales {
        let mut own = RowScales { of_queries: Sequence::<Real>::new(), tops: Array::<Real>::new(2usize) };
        #[comptime]
        if let ComptimeOption::Some(scales) = &args.scales {
            #[unroll]
            for r in 0..2usize {
                let query = min(first + comptime!(8 * r as i32), args.params.queries - 1);
                own.of_queries.push(scales.q.load(scales.q.offset(batch, head, query), 0usize));
                own.tops[r] = real(f64::NEG_INFINITY);
            }
        }
        own
    }

    /// After the last step, gives the softmax its true maxima. Its corrections are then still to be applied to O.
    pub fn settle(&self, softmax: &mut Softmax, scale: Scale) {
        let mut tops = Sequence::<Real>::new();
        tops.push(self.tops[0usize]);
        tops.push(self.tops[1usize]);
        let (maxima, _) = softmax.peek::<Warp>(scale, &tops);
        softmax.catch_up::<Warp>(scale, &maxima);
        softmax.drop_headroom();
    }
}

/// Waits until no more than `pending` products are running, and adds a finished `panel` of `P V` to O.
#[cube]
fn add_panel(memory: &Memory, iter: u32, #[comptime] panel: usize, #[comptime] pending: usize) {
    let (sums, o) = (
        comptime!(memory.tiles.panel_product(panel).result),
        comptime!(memory.tiles.products().o.result.chunk(panel, PANEL / 2)),
    );
    let scale = ptx::load_shared::<Real>(memory.shared.staged_tile(memory.layout.v_scales, iter).at(0usize, panel));
    ptx::wgmma_wait(pending);
    #[unroll]
    for i in 0..sums.len {
        ptx::set::<Real>(o, i, fma(ptx::get::<Real>(sums, i), scale, ptx::get::<Real>(o, i)));
    }
}

/// Starts `O += P V` with the V of iteration `iter`, which has arrived.
#[cube]
pub(super) fn start_panels(memory: &Memory, iter: u32) {
    let (tiles, panels) = (comptime!(memory.tiles), comptime!(memory.tiles.operands.v.channels / PANEL));
    #[unroll]
    for panel in 0..panels {
        if comptime!(panel >= 2) {
            add_panel(memory, iter, comptime!(panel - 2), 1usize);
        }
        let values = memory.v(iter).down(comptime!(panel as u32), PANEL).t();
        if comptime!(panel == 0 || !tiles.overlaps()) {
            ptx::wgmma_fence();
        }
        ptx::wgmma_registers(comptime!(tiles.panel_product(panel)), comptime!(tiles.products().p), values);
        if comptime!(panel + 1 == panels || !tiles.overlaps()) {
            ptx::wgmma_commit();
        }
    }
    if comptime!(!tiles.overlaps()) {
        add_panel(memory, iter, comptime!(panels - 2), 1usize);
    }
}

/// Waits for the products, and ends that.
#[cube]
pub(super) fn finish_panels(memory: &Memory, iter: u32) {
    let panels = comptime!(memory.tiles.operands.v.channels / PANEL);
    #[unroll]
    for panel in comptime!(if memory.tiles.overlaps() { 0 } else { panels - 1 })..panels {
        add_panel(memory, iter, panel, 0usize);
    }
    // All lanes must have read the scales before one releases them.
    ptx::warp_sync();
}

/// The dot products of a finished S, whose K must not have been released.
#[cube]
fn scaled_products(memory: &Memory, iter: u32, of_queries: &Sequence<Real>) -> Array<Real> {
    let (s, pair) = (comptime!(memory.tiles.products().s.result), comptime!(piece_registers().chunk(0, 2)));
    let of_keys = memory.shared.staged_tile(memory.layout.k_scales, iter).across(lane() % 4, 2usize);
    let mut products = Array::<Real>::new(s.len);
    #[unroll]
    for octet in 0..comptime!(s.len / 4) {
        ptx::load_shared_registers(pair, of_keys.at(0usize, comptime!(8 * octet)));
        #[unroll]
        for place in 0..4usize {
            let i = comptime!(4 * octet + place);
            let sum = Real::cast_from(ptx::get::<i32>(s, i));
            products[i] = sum * ptx::get::<Real>(pair, comptime!(place % 2)) * of_queries[comptime!(place / 2)];
        }
    }
    products
}

/// The largest of the unit's sums in row `r` of a finished S. Several chains keep the comparisons from waiting for each other.
#[cube]
fn largest_sum(#[comptime] r: usize, #[comptime] tiles: ForwardTiles) -> Real {
    let (s, fragment) = (comptime!(tiles.products().s.result), comptime!(tiles.fragment()));
    let mut chains = Array::<i32>::new(4usize);
    #[unroll]
    for c in 0..fragment.columns {
        let (sum, chain) = (ptx::get::<i32>(s, comptime!(fragment.index(r, c))), comptime!(c / 2 % 4));
        chains[chain] = if comptime!(c == 2 * chain) { sum } else { max(chains[chain], sum) };
    }
    Real::cast_from(max(max(chains[0usize], chains[1usize]), max(chains[2usize], chains[3usize])))
}

/// Writes some `words` of the next P from a finished S, whose rows are in these `units`. Adds the weights to `sums`.
#[cube]
fn weigh_words(
    softmax: &Softmax,
    scale: Scale,
    units: &Sequence<Real>,
    sums: &mut Array<Real>,
    #[comptime] words: (usize, usize),
    #[comptime] tiles: ForwardTiles,
) {
    #[unroll]
    for word in comptime!(words.0)..comptime!(words.1) {
        let r = comptime!(word % 2);
        let mut weights = Sequence::<Real>::new();
        #[unroll]
        for place in 0..4usize {
            let sum = ptx::get::<i32>(comptime!(tiles.products().s.result), comptime!(in_word(word)[place]));
            weights.push(softmax.weight::<Warp>(scale, r, Real::cast_from(sum), units[r]));
            sums[r] = if comptime!(word == r && place == 0) { weights[place] } else { sums[r] + weights[place] };
        }
        let packed = ptx::pack_bytes(
            weights[0usize],
            weights[1usize],
            weights[2usize],
            weights[3usize],
            comptime!(Format::E4m3),
        );
        ptx::set::<u32>(comptime!(tiles.next_weights().registers), word, packed);
    }
}

/// Turns a finished S into the next P, and releases its K. Tells whether the softmax has new corrections.
///
/// Finding a row's maximum is a chain of waits, beside which nothing else could run. So where a lane's keys share a scale
/// and no rule or mask applies, the maxima stay as they are for as long as the weights fit in e4m3, and the first weights are
/// computed before it is known that they do.
#[cube]
pub(super) fn weigh_sums(
    memory: &Memory,
    iter: u32,
    rows: &Rows,
    columns: Columns,
    scales: &mut RowScales,
    bias: &Sequence<Real>,
    softmax: &mut Softmax,
) -> bool {
    let (tiles, scale) = (comptime!(memory.tiles), rows.scale);
    let mut is_plain = false;
    let mut has_risen = true;
    if rows.has_no_rule() {
        let shared = ptx::load_shared::<Real>(
            memory.shared.staged_tile(memory.layout.k_scales, iter).across(lane() % 4, 1usize).at(0usize, tiles.keys),
        );
        let mut units = Sequence::<Real>::new();
        let mut tops = Sequence::<Real>::new();
        let mut sums = Array::<Real>::new(2usize);
        #[unroll]
        for r in 0..2usize {
            units.push(shared * scales.of_queries[r]);
        }
        weigh_words(&*softmax, scale, &units, &mut sums, comptime!((0, EARLY_WORDS)), tiles);
        #[unroll]
        for r in 0..2usize {
            tops.push(max(largest_sum(r, tiles) * units[r], scales.tops[r]));
        }
        let is_odd = shared == real(0.0) || columns.step.partial || scale.sign != real(1.0);
        let slack = real(comptime!(f64::from(LARGEST_E4M3).log2() - f64::from(HEADROOM)));
        is_plain = true;
        let can_lag = softmax.can_lag::<Warp>(scale, &tops, slack);
        has_risen = ptx::any_lane(is_odd || !can_lag);
        if has_risen {
            let (maxima, is_huge) = softmax.peek::<Warp>(scale, &tops);
            is_plain = !ptx::any_lane(is_odd || is_huge);
            if is_plain {
                softmax.catch_up::<Warp>(scale, &maxima);
                weigh_words(&*softmax, scale, &units, &mut sums, comptime!((0, EARLY_WORDS)), tiles);
            }
        }
        if is_plain {
            memory.k_pipeline.consumer_release(iter);
            weigh_words(&*softmax, scale, &units, &mut sums, comptime!((EARLY_WORDS, tiles.keys / 8)), tiles);
            let mut added = Sequence::<Real>::new();
            #[unroll]
            for r in 0..2usize {
                scales.tops[r] = tops[r];
                added.push(sums[r]);
            }
            softmax.add_sums(&added);
        }
    }
    if !is_plain {
        let mut scores = scaled_products(memory, iter, &scales.of_queries);
        memory.k_pipeline.consumer_release(iter);
        softmax.step::<Warp>(rows, columns, &mut scores, bias);
        write_rounded(comptime!(tiles.next_weights()), &scores);
        has_risen = ptx::any_lane(min(softmax.correction[0usize], softmax.correction[1usize]) < real(1.0));
    }
    has_risen
}

/// Makes the next P the one that products take.
#[cube]
pub(super) fn take_weights(#[comptime] tiles: ForwardTiles) {
    let (from, to) = (comptime!(tiles.next_weights().registers), comptime!(tiles.products().p.registers));
    #[unroll]
    for i in 0..comptime!(if from == to { 0 } else { to.len }) {
        ptx::set::<u32>(to, i, ptx::get::<u32>(from, i));
    }
}
