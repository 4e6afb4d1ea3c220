//! Tensors that launches build once, and later calls use again.

use super::{
    launcher::{Launcher, Phase},
    tensor::DeviceTensor,
};
use cubecl_common::device::ServiceId;
use cubecl_environment::stream::StreamId;
use std::sync::{Mutex, PoisonError};

/// Threads come and go, and each has a stream.
const STREAMS_KEPT: usize = 16;

/// What a [`Memo`] can keep.
pub trait Built: Clone {
    /// All that its launches were to write.
    fn tensors(&self) -> impl Iterator<Item = &DeviceTensor>;
}

impl Built for DeviceTensor {
    fn tensors(&self) -> impl Iterator<Item = &DeviceTensor> {
        [self].into_iter()
    }
}

#[derive(Debug)]
struct Entry<K, V> {
    key: K,
    value: V,
    /// Its launches are known to have been accepted.
    is_written: bool,
    phase: Phase,
}

/// Keeps the `KEPT` values that each stream has used last.
///
/// Streams share nothing. CubeCL orders them by where a buffer was allocated and not by where it was written, so one
/// could read what another is still building. Launches that share a counter must also take turns.
#[derive(Debug)]
pub struct Memo<K, V, const KEPT: usize>(Mutex<Recent<OfStream<K, V>>>);

type OfStream<K, V> = ((ServiceId, StreamId), Recent<Entry<K, V>>);

/// The most recently used comes last.
type Recent<T> = Vec<T>;

impl<K, V, const KEPT: usize> Default for Memo<K, V, KEPT> {
    fn default() -> Self {
        Self::new()
    }
}

impl<K, V, const KEPT: usize> Memo<K, V, KEPT> {
    pub const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }
}

fn take<T>(list: &mut Recent<T>, is_wanted: impl Fn(&T) -> bool) -> Option<T> {
    list.iter().position(is_wanted).map(|found| list.remove(found))
}

fn put<T>(list: &mut Recent<T>, item: T, most: usize) {
    if list.len() == most {
        list.remove(0);
    }
    list.push(item);
}

impl<K: PartialEq, V: Built, const KEPT: usize> Memo<K, V, KEPT> {
    /// The value of `key`, which `build` queues unless an earlier call has. Without a key nothing is used or kept.
    ///
    /// What a failed launch left unwritten is built anew. A launch fails on the device's thread, so a value's second
    /// use waits for that thread, though not for the GPU.
    ///
    /// A value serves only the [`Phase`] that built it, so a graph builds its own once in each replay. Those of other
    /// phases go first, since a recording can only use memory that its warm-up has freed.
    pub fn get(&self, launcher: &Launcher<'_>, key: Option<K>, build: impl FnOnce() -> V) -> V {
        let key = key.filter(|_| launcher.executes()).and_then(|key| Some((key, launcher.phase()?)));
        let Some((key, phase)) = key else { return build() };
        let stream = (launcher.client.service_id(), StreamId::current());
        // An entry is out of the list while it changes, so a panic cannot leave one half made.
        let mut streams = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let mut entries = take(&mut streams, |(known, _)| *known == stream).map_or_else(Vec::new, |(_, own)| own);
        entries.retain(|entry| entry.phase == phase);
        let kept = take(&mut entries, |entry| entry.key == key);
        let entry = match kept.filter(|entry| entry.is_written || launcher.has_written(entry.value.tensors())) {
            Some(entry) => Entry { is_written: true, ..entry },
            None => Entry { key, value: build(), is_written: false, phase },
        };
        let value = entry.value.clone();
        // Another thread may have begun a dry run meanwhile.
        if launcher.executes() {
            put(&mut entries, entry, KEPT);
        }
        put(&mut streams, (stream, entries), STREAMS_KEPT);
        value
    }

    /// All that is kept, on any stream.
    pub fn values(&self) -> Vec<V> {
        let streams = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        streams.iter().flat_map(|(_, entries)| entries).map(|entry| entry.value.clone()).collect()
    }
}
