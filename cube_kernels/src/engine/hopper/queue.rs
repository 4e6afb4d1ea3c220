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

#[derive(CubeType, CubeLaunch)]
pub(super) struct Queue {
    /// Counts the items taken beyond each cube's first. Zero at launch.
    counter: Buffer,
    pub order: Order,
}

impl Queue {
    /// Not yet cleared.
    pub fn counter(launcher: &Launcher<'_>) -> DeviceTensor {
        DeviceTensor::empty(launcher.client, &[1], ElemType::UInt(UIntKind::U32))
    }

    /// Makes a counter of its own, unless it is given one that is `cleared`.
    pub fn bind(launcher: &Launcher<'_>, work: &Work, cleared: Option<DeviceTensor>) -> QueueLaunch {
        let counter = cleared.unwrap_or_else(|| {
            let counter = Self::counter(launcher);
            // Only a cube that takes a second item reads it.
            if work.items() > launcher.hardware.multiprocessors {
                launcher.zero(&counter);
            }
            counter
        });
        QueueLaunch::new(Binding::write(&counter), work.order())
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
