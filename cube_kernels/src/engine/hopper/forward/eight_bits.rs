//! What a consumer does differently with [eight bits](super::quantize).
//!
//! Tensor cores sum e4m3 products in about 14 bits, and a long sum would lose its later terms. So they only sum one step,
//! a panel of channels at a time, and the unit adds that to O in f32.
//!
//! ```text
//! for each panel:  start T = P V;  wait for the one before;  O += T * scale for that one
//! ```
//!
//! That scale can take a row's corrections along, so O itself is rescaled only once they have grown large.

use super::args::{Args, Memory};
use crate::{
    algorithm::{Columns, Rows, Softmax},
    engine::{
        hopper::tiles::{ForwardTiles, PANEL, SCALE_WORDS},
        tensor_core::{Warp, lane, piece_registers, write_rounded},
    },
    launch::{Real, real},
    tile::{Product, RegisterOperand, Registers, ptx},
};
use cubecl::prelude::*;

/// Weights are two to this power too large, since e4m3 has nothing between zero and 2^-9.
pub(super) const HEADROOM: u32 = 8;

fn value_scales() -> Registers {
    Registers::new("v_scale", SCALE_WORDS)
}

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
        let all = [self.panel_sums(), value_scales()]
            .into_iter()
            .chain(self.overlaps().then(|| self.next_weights().registers));
        all.filter(|_| self.operands.has_eight_bits()).collect()
    }

    fn panel_product(self, panel: usize) -> Product {
        Product { result: self.panel_sums().chunk(panel % 2, PANEL / 2), accumulate: false, ..self.products().o }
    }
}

/// O is rescaled once it is owed a correction below this.
const MOST_OWED: f64 = 1e-6;

/// What a unit keeps for each of its two rows. It is not used without eight bits.
#[derive(CubeType)]
pub(super) struct RowScales {
    of_queries: Sequence<Real>,
    /// What O has yet to be multiplied by.
    owed: Array<Real>,
}

#[cube]
impl RowScales {
    /// For the queries from `first` on.
    pub fn new(args: &Args, batch: i32, head: i32, first: i32) -> RowScales {
        let mut own = RowScales { of_queries: Sequence::<Real>::new(), owed: Array::<Real>::new(2usize) };
        #[comptime]
        if let ComptimeOption::Some(scales) = &args.scales {
            #[unroll]
            for r in 0..2usize {
                let query = min(first + comptime!(8 * r as i32), args.params.queries - 1);
                own.of_queries.push(scales.q.load(scales.q.offset(batch, head, query), 0usize));
                own.owed[r] = real(1.0);
            }
        }
        own
    }

    /// Takes on the corrections of a step.
    pub fn owe(&mut self, softmax: &Softmax, #[comptime] o: Registers) {
        self.owed[0usize] *= softmax.correction[0usize];
        self.owed[1usize] *= softmax.correction[1usize];
        if ptx::any_lane(min(self.owed[0usize], self.owed[1usize]) < real(MOST_OWED)) {
            self.pay(o);
        }
    }

    pub fn pay(&mut self, #[comptime] o: Registers) {
        ptx::scale_rows(o, &self.owed, 2usize);
        self.owed[0usize] = real(1.0);
        self.owed[1usize] = real(1.0);
    }

    /// Adds a finished `panel` of `P V` to O.
    fn add_panel(&self, memory: &Memory, #[comptime] panel: usize) {
        let (sums, o) = (
            comptime!(memory.tiles.panel_product(panel).result),
            comptime!(memory.tiles.products().o.result.chunk(panel, PANEL / 2)),
        );
        let scale = ptx::get::<Real>(comptime!(value_scales()), panel) * real(comptime!(0.5f64.powi(HEADROOM as i32)));
        #[unroll]
        for i in 0..sums.len {
            let factor = scale * ptx::approximate("rcp.approx.ftz", self.owed[comptime!(i / 2 % 2)]);
            ptx::set::<Real>(o, i, fma(ptx::get::<Real>(sums, i), factor, ptx::get::<Real>(o, i)));
        }
    }

    /// Starts `O += P V` with the V of iteration `iter`, which has arrived.
    pub fn start_output(&self, memory: &Memory, iter: u32) {
        let (tiles, panels) = (comptime!(memory.tiles), comptime!(memory.tiles.operands.v.channels / PANEL));
        ptx::load_shared_registers(
            comptime!(value_scales()),
            memory.shared.staged_tile(memory.layout.v_scales, iter).address,
        );
        #[unroll]
        for panel in 0..panels {
            if comptime!(panel >= 2) {
                ptx::wgmma_wait(1usize);
                self.add_panel(memory, comptime!(panel - 2));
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
    }

    /// Waits for the products, and ends that.
    pub fn finish_output(&self, memory: &Memory) {
        let panels = comptime!(memory.tiles.operands.v.channels / PANEL);
        #[unroll]
        for panel in comptime!(panels.saturating_sub(2))..panels {
            ptx::wgmma_wait(comptime!(usize::from(panel + 1 < panels && !memory.tiles.overlaps())));
            self.add_panel(memory, panel);
        }
    }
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

/// Turns a finished S into the next P, and releases its K.
///
/// Until a row's maximum is known, nothing else can run. So where a lane's keys share a scale and no rule or mask applies, it
/// is found among the integers, and their conversion falls beside the exponentials.
#[cube]
pub(super) fn weigh_sums(
    memory: &Memory,
    iter: u32,
    rows: &Rows,
    columns: Columns,
    scales: &RowScales,
    bias: &Sequence<Real>,
    softmax: &mut Softmax,
) {
    let (tiles, products) = (comptime!(memory.tiles), comptime!(memory.tiles.products()));
    let mut is_plain = false;
    if rows.has_no_rule() {
        let shared = ptx::load_shared::<Real>(
            memory.shared.staged_tile(memory.layout.k_scales, iter).across(lane() % 4, 1usize).at(0usize, tiles.keys),
        );
        let mut units = Sequence::<Real>::new();
        let mut tops = Sequence::<Real>::new();
        #[unroll]
        for r in 0..2usize {
            units.push(shared * scales.of_queries[r]);
            tops.push(largest_sum(r, tiles) * units[r]);
        }
        let (maxima, is_huge) = softmax.peek::<Warp>(rows.scale, &tops);
        is_plain =
            !ptx::any_lane(is_huge || shared == real(0.0) || columns.step.partial || rows.scale.sign != real(1.0));
        if is_plain {
            memory.k_pipeline.consumer_release(iter);
            let mut weights = Array::<Real>::new(products.s.result.len);
            #[unroll]
            for i in 0..products.s.result.len {
                weights[i] = Real::cast_from(ptx::get::<i32>(products.s.result, i));
            }
            softmax.weigh_in_units::<Warp>(rows.scale, &maxima, &units, &mut weights);
            write_rounded(comptime!(tiles.next_weights()), &weights);
        }
    }
    if !is_plain {
        let mut scores = scaled_products(memory, iter, &scales.of_queries);
        // All lanes must have read the scales before one releases them.
        ptx::warp_sync();
        memory.k_pipeline.consumer_release(iter);
        softmax.step::<Warp>(rows, columns, &mut scores, bias);
        write_rounded(comptime!(tiles.next_weights()), &scores);
    }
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
