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
        let counter = match cleared {
            Some(counter) => Binding::write(&counter),
            // Only a cube that takes a second item reads it.
            None if work.items() <= launcher.hardware.multiprocessors => Binding::untouched(result, COUNTER),
            None => Binding::write(&launcher.zeros(&[1], COUNTER)),
        };
        QueueLaunch::new(counter, work.order())
    }

    pub fn spec(launcher: &Launcher<'_>, work: &Work, name: &'static str, groups: usize) -> Spec {
        Spec { name, units: 128 * (groups + 1), cubes: work.items().min(launcher.hardware.multiprocessors) }
    }
}

#[cube]
impl Queue {
    /// For the loading warp, the number of its cube's next item: `items` or more if there is none.
    pub fn take(&self) -> u32 {
        let items = self.order.items();
        let mut item = items;
        if items > CUBE_COUNT_X && lane() == 0 {
            item = CUBE_COUNT_X + ptx::count_up(ptx::address_of(&self.counter));
        }
        ptx::uniform(item)
    }
}
