//! Counters that outlive a launch, so that the next need not clear one.

use super::{Binding, DeviceTensor, Launcher, Memo};
use cubecl::ir::{ElemType, UIntKind};

pub(crate) const COUNTER: ElemType = ElemType::UInt(UIntKind::U32);

/// One for each stream.
#[derive(Debug, Default)]
pub(crate) struct Counters(Memo<(), DeviceTensor, 1>);

impl Counters {
    /// A counter at zero, for a launch that leaves it so.
    pub fn bind(&self, launcher: &mut Launcher<'_>) -> Binding {
        // A graph may be replayed on any stream, and what is being recorded has not run.
        let key = (!launcher.client.is_capturing()).then_some(());
        Binding::restored(&self.0.get(launcher, key, |launcher| launcher.zeros(&[1], COUNTER)))
    }
}
