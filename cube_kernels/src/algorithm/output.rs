//! What a forward kernel writes.

use super::softmax::FinishedRow;
use crate::{
    geometry::{Job, KernelParams, NO_SEQUENCE, Segment},
    launch::{Binding, Buffer, DeviceTensor, Real, View, real},
};
use cubecl::prelude::*;

/// The host side of an [`Output`].
#[derive(Clone, Copy)]
pub struct Targets<'a> {
    pub out: &'a DeviceTensor,
    /// Its rows have room for a multiple of this many channels.
    pub row_multiple: usize,
    /// The logarithm of e, in the base of the normalizer.
    pub log_e: f64,
    /// The log-sum-exp and the normalizer, if they are wanted.
    pub lse: Option<[&'a DeviceTensor; 2]>,
}

#[derive(CubeType, CubeLaunch)]
pub struct Output {
    pub out: View,
    lse: Buffer,
    normalizer: Buffer,
    /// Zero or one. It is not compiled in, so that a call that wants them and one that does not share a kernel.
    wants_lse: u32,
}

impl Output {
    pub fn bind(job: Job<'_>, Targets { out, lse, .. }: Targets<'_>) -> OutputLaunch {
        let unwanted = || [(); 2].map(|()| Binding::untouched(Binding::write(out), job.problem.real()));
        let (wants_lse, [lse, normalizer]) =
            (lse.is_some().into(), lse.map_or_else(unwanted, |t| t.map(Binding::write)));
        OutputLaunch { out: View::write(out), lse, normalizer, wants_lse }
    }
}

#[cube]
impl Output {
    pub fn store_lse(&self, params: &KernelParams, segment: Segment, head: i32, query: i32, row: &FinishedRow) {
        if self.wants_lse == 1 {
            let index = params.row_index(segment, head, query);
            // Tokens outside every sequence do not even meet the sink.
            let is_outside = comptime!(segment.source.is_varlen()) && segment.number == NO_SEQUENCE;
            self.lse.store::<Real>(index, select(is_outside, real(f64::NEG_INFINITY), row.lse));
            self.normalizer.store::<Real>(index * 2, row.max);
            self.normalizer.store::<Real>(index * 2 + 1, row.log_sum);
        }
    }
}
