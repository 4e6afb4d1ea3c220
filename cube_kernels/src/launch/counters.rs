//! Counters that outlive a launch, so that the next need not clear one.

use super::{Binding, DeviceTensor, Launcher};
use cubecl::ir::{ElemType, UIntKind};
use cubecl_common::device::ServiceId;
use cubecl_environment::stream::StreamId;
use std::sync::{Mutex, PoisonError};

pub(crate) const COUNTER: ElemType = ElemType::UInt(UIntKind::U32);

/// Threads come and go, and each has a stream.
const STREAMS_KEPT: usize = 8;

/// One for each stream, since launches that share a counter must take turns.
#[derive(Debug, Default)]
pub(crate) struct Counters(Mutex<Vec<((ServiceId, StreamId), DeviceTensor)>>);

impl Counters {
    /// A counter at zero, for a launch that leaves it so.
    pub fn bind(&self, launcher: &Launcher<'_>) -> Binding {
        // A graph may be replayed on any stream, and what is being recorded or dropped has not run.
        if launcher.client.is_capturing() || !launcher.executes() {
            return Binding::restored(&launcher.zeros(&[1], COUNTER));
        }
        let stream = (launcher.client.service_id(), StreamId::current());
        let mut kept = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, counter)) = kept.iter().find(|(known, _)| *known == stream) {
            return Binding::restored(counter);
        }
        if kept.len() == STREAMS_KEPT {
            kept.remove(0);
        }
        let counter = launcher.zeros(&[1], COUNTER);
        kept.push((stream, counter.clone()));
        Binding::restored(&counter)
    }
}
