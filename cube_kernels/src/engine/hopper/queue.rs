//! The queue of tiles that the cubes share.

use crate::{
    DeviceTensor,
    algorithm::Job,
    engine::tensor_core::{
        lanes::lane,
        order::{Order, Work},
        ptx,
    },
    launch::{Binding, Buffer, COUNTER, Launcher, Spec},
};
use cubecl::prelude::*;

#[derive(CubeType, CubeLaunch)]
pub(super) struct Queue {
    /// Counts the items taken beyond each cube's first. Every item ends in a take, and the last returns it to zero.
    counter: Buffer,
    /// One if the items are dealt out in turn instead, and the counter is never touched.
    is_dealt: u32,
    pub order: Order,
}

impl Queue {
    /// Not yet cleared.
    pub fn counter(launcher: &Launcher<'_>) -> DeviceTensor {
        DeviceTensor::empty(launcher, &[1], COUNTER)
    }

    /// Takes the mask's counter, unless it is given one that is `cleared`.
    pub fn bind(launcher: &mut Launcher<'_>, job: Job<'_>, work: &Work, cleared: Option<DeviceTensor>) -> QueueLaunch {
        // Where no cube can fall behind, a counter is not worth the launch that first clears it.
        let is_dealt = cleared.is_none() && (work.is_even || work.items() <= launcher.hardware.multiprocessors);
        let counter = match cleared {
            Some(counter) => Binding::restored(&counter),
            None if is_dealt => Binding::untouched(Binding::read(&job.inputs.q), COUNTER),
            None => job.call.tables.counters.bind(launcher),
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
            item = CUBE_COUNT_X + ptx::count_up(ptx::address_of(&self.counter), self.order.items() - 1);
        }
        ptx::uniform(item)
    }
}
