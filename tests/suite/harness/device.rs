//! Watching a device.

use super::Target;
use burn::{
    backend::DispatchDevice,
    tensor::{DType, Int, Tensor},
};
use cubecl::{
    launched::LaunchedKernels,
    logging::{LaunchObservation, LaunchObserver},
    prelude::Client,
};
use std::{
    panic::{self, AssertUnwindSafe},
    sync::{Arc, Mutex},
};

/// Of an engine's device.
pub fn client(target: &Target) -> Client {
    let DispatchDevice::Cube(device) = target.device.as_dispatch().clone().inner() else {
        panic!("it is not CubeCL's")
    };
    device.client()
}

fn sync(target: &Target) {
    target.device.sync().expect("the device has not faulted");
}

/// Leaves NaN, of every float type, in the memory that tensors of `lens` elements will get next.
pub fn dirty_memory(target: &Target, lens: [usize; 4]) {
    let device = target.plain_device();
    let words = lens.into_iter().flat_map(|len| [len, len, len / 2, len / 2, len / 32, len / 64]);
    let all_ones = |words: usize| Tensor::<1, Int>::full([words.next_multiple_of(16) + 16], -1, (&device, DType::I32));
    let held: Vec<_> = words.map(all_ones).collect();
    sync(target);
    drop(held);
}

#[derive(Default)]
struct Names(Mutex<Vec<&'static str>>);

impl LaunchObserver for Names {
    fn launched(&self, kernel: &'static str) {
        self.0.lock().unwrap().push(kernel);
    }
}

/// The names of the kernels that `work` launches, Burn's own included. Fusion skips what is
/// dropped, so `work` should return its tensors.
pub fn launched<T>(target: &Target, work: impl FnOnce() -> T) -> (T, Vec<&'static str>) {
    sync(target);
    let names = Arc::new(Names::default());
    let observation = LaunchObservation::new(names.clone());
    let result = work();
    sync(target);
    drop(observation);
    let names = names.0.lock().unwrap().clone();
    (result, names)
}

/// How many differently compiled kernels `work` launches.
pub fn distinct_kernels<T>(target: &Target, work: impl FnOnce() -> T) -> usize {
    sync(target);
    let kernels = LaunchedKernels::new();
    let _held = work();
    sync(target);
    kernels.finish().len()
}

/// The message of the panic that `work` must end in.
#[track_caller]
pub fn panic_message<T>(work: impl FnOnce() -> T) -> String {
    let hook = panic::take_hook();
    panic::set_hook(Box::new(|_| ()));
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    panic::set_hook(hook);
    let Err(payload) = outcome else { panic!("there was no panic") };
    payload.downcast_ref::<String>().cloned().or(payload.downcast_ref::<&str>().map(|&text| text.into())).unwrap()
}
