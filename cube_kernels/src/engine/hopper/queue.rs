//! The queue of tiles that the cubes share.

use crate::{
    DeviceTensor,
    engine::tensor_core::{
        lanes::lane,
        order::{Order, Work},
        ptx,
    },
    launch::{Binding, Buffer, Launcher, Spec},
};
use cubecl::{ir::UIntKind, prelude::*};

const COUNTER: ElemType = ElemType::UInt(UIntKind::U32);

#[derive(CubeType, CubeLaunch)]
pub(super) struct Queue {
    /// Counts the items taken beyond each cube's first. Zero at launch.
    counter: Buffer,
    /// One if the items are dealt out in turn instead, and the counter is never touched.
    is_dealt: u32,
    pub order: Order,
}

impl Queue {
    /// Not yet cleared.
    pub fn counter(launcher: &Launcher<'_>) -> DeviceTensor {
        DeviceTensor::empty(launcher.client, &[1], COUNTER)
    }

    /// Makes a counter of its own, unless it is given one that is `cleared`. The launch writes to `result`.
    pub fn bind(
        launcher: &Launcher<'_>,
        work: &Work,
        cleared: Option<DeviceTensor>,
        result: &DeviceTensor,
    ) -> QueueLaunch {
        // Where no cube can fall behind, a counter is not worth the launch that clears it.
        let is_dealt = cleared.is_none() && (work.is_even || work.items() <= launcher.hardware.multiprocessors);
        let counter = match cleared {
            Some(counter) => Binding::write(&counter),
            None if is_dealt => Binding::untouched(result, COUNTER),
            None => Binding::write(&launcher.zeros(&[1], COUNTER)),
        };
        QueueLaunch::new(counter, u32::from(is_dealt), work.order())
    }

    pub fn spec(launcher: &Launcher<'_>, work: &Work, name: &'static str, groups: usize) -> Spec {
        Spec { name, units: 128 * (groups + 1), cubes: work.items().min(launcher.hardware.multiprocessors) }
    }
}

#[cube]
impl Queue {
    /// For the loading warp, the number of its cube's item after `last`: the count of items or more if there is none.
    pub fn take(&self, last: u32) -> u32 {
        let mut item = last + CUBE_COUNT_X;
        if self.is_dealt == 0 && lane() == 0 {
            item = CUBE_COUNT_X + ptx::count_up(ptx::address_of(&self.counter));
        }
        ptx::uniform(item)
    }
}
