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

#[derive(CubeType, CubeLaunch)]
struct Merging {
    outputs: Pairing,
    own_lse: View,
    shared_lse: View,
    /// It may be absent.
    merged_lse: View,
}

#[cube]
fn merge(args: &Merging, #[comptime] _config: ()) {
    let (own, shared) = (&args.outputs.own, &args.outputs.shared);
    if ABSOLUTE_POS < args.outputs.len {
        let at = args.outputs.element();
        let own_lse = args.own_lse.load(args.own_lse.offset(0i32, at.head, at.token), 0usize);
        let mut lse = own_lse;
        if at.is_shared {
            // A finished row is a partial result whose maximum is its log-sum-exp, and whose sum is one.
            let mut maxima = Sequence::<Real>::new();
            let mut sums = Sequence::<Real>::new();
            maxima.push(own_lse);
            maxima.push(args.shared_lse.load(args.shared_lse.offset(0i32, at.head, at.row), 0usize));
            sums.push(real(1.0));
            sums.push(real(1.0));
            let mut softmax = Softmax::new(comptime!(Fragment::dense(1, 2, false)));
            let factors = softmax.merge::<Exact>(0usize, &maxima, &sums, Scale::natural());
            let (top, sum) = softmax.own_share(0usize);
            let offset = own.offset(0i32, at.head, at.token);
            let of_prefix = shared.load(shared.offset(0i32, at.head, at.row), at.channel);
            let total = own.load(offset, at.channel) * factors[0usize] + of_prefix * factors[1usize];
            own.store(offset, at.channel, select(sum == real(0.0), real(0.0), total / sum));
            lse = top + sum.ln();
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

    /// Merges the results of the prefixes into the output of `own`. The log-sum-exp of both goes to `lse`.
    pub(crate) fn merge(
        &self,
        launcher: &Launcher<'_>,
        [own, shared]: [&Outputs<DeviceTensor>; 2],
        lse: Option<&DeviceTensor>,
    ) {
        let args = MergingLaunch {
            outputs: self.pair(&own.out, &shared.out, [View::write, View::read]),
            own_lse: View::read(&own.lse),
            shared_lse: View::read(&shared.lse),
            merged_lse: lse.map_or_else(View::absent, View::write),
        };
        launcher.launch::<Merging, ()>(launcher.elementwise("attention_merge", own.out.len()), merge::expand, args, ());
    }
}

type Bind = fn(&DeviceTensor) -> ViewLaunch;
