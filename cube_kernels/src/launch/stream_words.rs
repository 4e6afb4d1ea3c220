//! Counters that stay with a stream from launch to launch.

use super::{
    launcher::{Launcher, Phase},
    memo::Memo,
    tensor::DeviceTensor,
};
use cubecl::ir::{ElemType, UIntKind};
use cubecl_common::device::ServiceId;
use cubecl_environment::stream::StreamId;
use std::sync::{Mutex, PoisonError};

pub const COUNTER: ElemType = ElemType::UInt(UIntKind::U32);

/// Some words for each stream, which start at zero. CubeCL replays a graph on the stream that recorded it.
pub struct StreamWords {
    eager: Memo<(), DeviceTensor, 1>,
    /// These are never freed, since a graph does not say when it is dropped.
    in_graphs: Mutex<Vec<((ServiceId, StreamId), DeviceTensor)>>,
}

impl StreamWords {
    pub const fn new() -> Self {
        Self { eager: Memo::new(), in_graphs: Mutex::new(Vec::new()) }
    }

    /// `count` must be the same at each call for one device.
    pub fn get(&self, launcher: &Launcher<'_>, count: usize) -> DeviceTensor {
        let zeros = || launcher.zeros(&[count], COUNTER);
        if !launcher.client.is_capturing() || !launcher.executes() {
            return self.eager.get(launcher, Some(()), zeros);
        }
        let stream = (launcher.client.service_id(), StreamId::current());
        let mut all = self.in_graphs.lock().unwrap_or_else(PoisonError::into_inner);
        all.retain(|(owner, words)| *owner != stream || launcher.has_written([words]));
        all.iter().find(|(owner, _)| *owner == stream).map(|(_, words)| words.clone()).unwrap_or_else(|| {
            let words = zeros();
            // A capture begins with warm-up runs, which clear them. What is being recorded has not run.
            if !matches!(launcher.phase(), Some(Phase::Recording(_))) {
                all.push((stream, words.clone()));
            }
            words
        })
    }
}
