//! The launches on either side of the two passes of a call whose sequences share [prefixes](Prefixes).
//!
//! ```text
//! gather the queries of each prefix;  attend to the prefixes;  attend to each sequence's other keys;  merge
//! ```

use super::{rows::Scale, softmax::Softmax};
use crate::{
    geometry::Indices,
    launch::{DeviceTensor, Launcher, Real, View, ViewLaunch, real},
    problem::{Outputs, Prefixes},
    rule::Exact,
    tile::Fragment,
};
use cubecl::prelude::*;

/// What both kernels take. They have a unit for each element of `own`.
#[derive(CubeType, CubeLaunch)]
struct Pairing {
    /// A row for each query.
    own: View,
    /// A row for each query of a prefix.
    shared: View,
    rows: Indices,
    shared_rows: i32,
    heads: usize,
    len: usize,
}

/// A unit's element.
#[derive(CubeType)]
struct Element {
    head: i32,
    token: i32,
    channel: usize,
    /// Among those of the prefixes, if it `is_shared`.
    row: i32,
    is_shared: bool,
}

#[cube]
impl Pairing {
    fn element(&self) -> Element {
        let (line, channel) = (ABSOLUTE_POS / self.own.channels, ABSOLUTE_POS % self.own.channels);
        let (token, head) = ((line / self.heads) as i32, (line % self.heads) as i32);
        let row = self.rows.at(0i32, token);
        Element { head, token, channel, row, is_shared: row >= 0 && row < self.shared_rows }
    }
}

#[cube]
fn gather(args: &Pairing, #[comptime] _config: ()) {
    if ABSOLUTE_POS < args.len {
        let at = args.element();
        if at.is_shared {
            let value = args.own.load(args.own.offset(0i32, at.head, at.token), at.channel);
            args.shared.store(args.shared.offset(0i32, at.head, at.row), at.channel, value);
        }
    }
}

/// What a pass has left of each row's softmax.
#[derive(CubeType, CubeLaunch)]
struct Finished {
    lse: View,
    normalizer: View,
    /// The log-sum that stands for a natural logarithm of one.
    log_e: InputScalar,
}

/// No number of keys gives a larger log-sum. A sink that dwarfs the scores does, and so does a row with no key.
const LARGEST_LOG_SUM: f64 = 32.0;

#[cube]
impl Finished {
    fn lse(&self, head: i32, row: i32) -> Real {
        self.lse.load(self.lse.offset(0i32, head, row), 0usize)
    }

    /// A row as a partial result: its maximum in `unit`s, and its sum. In the log-sum-exp, a huge maximum has swallowed
    /// the sum, so that serves only where the keys count for nothing.
    fn partial(&self, head: i32, row: i32, unit: Real) -> (Real, Real) {
        let offset = self.normalizer.offset(0i32, head, row);
        let log_sum = self.normalizer.load(offset, 1usize) / self.log_e.get::<Real>();
        let has_weight = log_sum <= real(LARGEST_LOG_SUM);
        let top = select(has_weight, self.normalizer.load(offset, 0usize), self.lse(head, row) / unit);
        (top, select(has_weight, log_sum, real(0.0)).exp())
    }
}

#[derive(CubeType, CubeLaunch)]
struct Merging {
    outputs: Pairing,
    own: Finished,
    shared: Finished,
    /// The score that a maximum of one stands for.
    unit: InputScalar,
    /// It may be absent.
    merged_lse: View,
}

#[cube]
fn merge(args: &Merging, #[comptime] _config: ()) {
    let (own, shared) = (&args.outputs.own, &args.outputs.shared);
    if ABSOLUTE_POS < args.outputs.len {
        let at = args.outputs.element();
        let mut lse = args.own.lse(at.head, at.token);
        if at.is_shared {
            let unit = args.unit.get::<Real>();
            let (own_top, own_sum) = args.own.partial(at.head, at.token, unit);
            let (shared_top, shared_sum) = args.shared.partial(at.head, at.row, unit);
            let mut maxima = Sequence::<Real>::new();
            let mut sums = Sequence::<Real>::new();
            maxima.push(own_top);
            maxima.push(shared_top);
            sums.push(own_sum);
            sums.push(shared_sum);
            let mut softmax = Softmax::new(comptime!(Fragment::dense(1, 2, false)));
            let factors = softmax.merge::<Exact>(0usize, &maxima, &sums, Scale::in_units(unit));
            let (top, sum) = softmax.own_share(0usize);
            let offset = own.offset(0i32, at.head, at.token);
            let of_own = own.load(offset, at.channel) * (factors[0usize] * own_sum / sum);
            let of_prefix =
                shared.load(shared.offset(0i32, at.head, at.row), at.channel) * (factors[1usize] * shared_sum / sum);
            own.store(offset, at.channel, select(sum == real(0.0), real(0.0), of_own + of_prefix));
            lse = top * unit + sum.ln();
        }
        if args.merged_lse.buffer.is_bound() {
            if at.channel == 0 {
                args.merged_lse.store(args.merged_lse.offset(0i32, at.head, at.token), 0usize, lse);
            }
        }
    }
}

impl Prefixes<DeviceTensor> {
    fn pair(&self, own: &DeviceTensor, shared: &DeviceTensor, [of_own, of_shared]: [Bind; 2]) -> PairingLaunch {
        PairingLaunch {
            own: of_own(own),
            shared: of_shared(shared),
            rows: Indices::bind(Some(&self.rows)),
            shared_rows: shared.shape[2] as i32,
            heads: own.shape[1],
            len: own.len(),
        }
    }

    /// The queries of the prefixes, in a tensor of so many `rows`.
    pub(crate) fn gather(&self, launcher: &Launcher<'_>, q: &DeviceTensor, rows: usize) -> DeviceTensor {
        let gathered = launcher.empty(&[1, q.shape[1], rows, q.shape[3]], q.dtype);
        launcher.address([q]);
        let args = self.pair(q, &gathered, [View::read, View::write]);
        launcher.launch::<Pairing, ()>(launcher.elementwise("attention_gather", q.len()), gather::expand, args, ());
        gathered
    }

    /// Merges the results of the prefixes into the output of `own`. The log-sum-exp of both goes to `lse`. `units` are
    /// those of the two normalizers.
    pub(crate) fn merge(
        &self,
        launcher: &Launcher<'_>,
        [own, shared]: [&Outputs<DeviceTensor>; 2],
        units: [[f64; 2]; 2],
        lse: Option<&DeviceTensor>,
    ) {
        let scalar = |value: f64| InputScalar::new(value, own.lse.dtype);
        let finished = |pass: &Outputs<DeviceTensor>, [_, log_e]: [f64; 2]| FinishedLaunch {
            lse: View::read(&pass.lse),
            normalizer: View::read(&pass.normalizer),
            log_e: scalar(log_e),
        };
        let args = MergingLaunch {
            outputs: self.pair(&own.out, &shared.out, [View::write, View::read]),
            own: finished(own, units[0]),
            shared: finished(shared, units[1]),
            unit: scalar(units[0][0]),
            merged_lse: lse.map_or_else(View::absent, View::write),
        };
        launcher.launch::<Merging, ()>(launcher.elementwise("attention_merge", own.out.len()), merge::expand, args, ());
    }
}

type Bind = fn(&DeviceTensor) -> ViewLaunch;
