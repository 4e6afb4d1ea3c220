//! Knowing whether what was built from a tensor still holds.

use super::{launcher::Launcher, tensor::DeviceTensor};
use cubecl_runtime::memory_management::ManagedMemoryId;
use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError, Weak,
        atomic::{AtomicBool, Ordering},
    },
};

/// The contents of one allocation between two overwrites. A cache's key holds one for each tensor that its value was
/// built from. All views of an allocation share it.
#[derive(Debug, Clone)]
pub struct Version(Arc<Allocation>);

impl PartialEq for Version {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

#[derive(Debug)]
struct Allocation(ManagedMemoryId);

impl Drop for Allocation {
    fn drop(&mut self) {
        // The entry may be that of a later version, which must stay.
        versions().extract_if(self.0..=self.0, |_, version| version.strong_count() == 0).for_each(drop);
    }
}

/// The current version of each allocation that some key names. It would be a field of the allocation if CubeCL's
/// handles had room for one. CubeCL never gives an id twice.
fn versions() -> MutexGuard<'static, BTreeMap<ManagedMemoryId, Weak<Allocation>>> {
    static VERSIONS: Mutex<BTreeMap<ManagedMemoryId, Weak<Allocation>>> = Mutex::new(BTreeMap::new());
    VERSIONS.lock().unwrap_or_else(PoisonError::into_inner)
}

impl DeviceTensor {
    pub(crate) fn version(&self) -> Version {
        let (id, mut versions) = (self.handle.memory.descriptor().id, versions());
        let version = versions.get(&id).and_then(Weak::upgrade).unwrap_or_else(|| Arc::new(Allocation(id)));
        versions.insert(id, Arc::downgrade(&version));
        Version(version)
    }

    /// Outdates what was built from this tensor's allocation, and nothing else.
    pub(crate) fn end_version(&self) {
        versions().remove(&self.handle.memory.descriptor().id);
    }
}

/// Belongs to a cache of tensors that are built from others.
#[derive(Debug, Default)]
pub struct Freshness {
    /// Those others are part of a graph, whose user may write to them by any means at any time.
    is_recorded: AtomicBool,
}

impl Freshness {
    /// Whether the cache may be used and filled. After its first capture it serves captures alone, each of which builds
    /// what it needs from the tensors as they are at each replay.
    pub fn may_keep(&self, launcher: &Launcher<'_>) -> bool {
        let is_capturing = launcher.client.is_capturing();
        !self.is_recorded.fetch_or(is_capturing, Ordering::Relaxed) || is_capturing
    }
}
