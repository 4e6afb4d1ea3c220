//! Who compiles a call's kernels, and when.

use super::{child, lines_after, output_of, trial};
use burn::tensor::{DType, Device, Tensor};
use burn_flash_attention::{Attention, Mask};
use cubecl::dry_run::DryRun;
use libtest_mimic::Trial;
use std::{
    sync::{Condvar, Mutex},
    thread,
    time::Duration,
};

/// Far longer than any step takes. A scene that would hang fails after it.
const PATIENCE: Duration = Duration::from_secs(120);

/// Hears of each kernel as its compiler ends, and can hold that compiler up.
struct Compilations {
    /// Whether compilers are held, and how many have ended.
    state: Mutex<(bool, usize)>,
    changed: Condvar,
}

static COMPILATIONS: Compilations = Compilations { state: Mutex::new((false, 0)), changed: Condvar::new() };

impl Compilations {
    fn change(&self, change: impl FnOnce(&mut (bool, usize))) {
        change(&mut self.state.lock().unwrap());
        self.changed.notify_all();
    }

    fn wait_until(&self, holds: impl Fn((bool, usize)) -> bool) {
        let state = self.state.lock().unwrap();
        assert!(!self.changed.wait_timeout_while(state, PATIENCE, |state| !holds(*state)).unwrap().1.timed_out());
    }
}

impl log::Log for Compilations {
    fn enabled(&self, metadata: &log::Metadata<'_>) -> bool {
        metadata.target().starts_with("burn_flash_attention")
    }

    fn log(&self, record: &log::Record<'_>) {
        if self.enabled(record.metadata()) {
            eprintln!("{}", record.args());
            if record.args().to_string().starts_with("compiled ") {
                self.change(|(_, ended)| *ended += 1);
                self.wait_until(|(is_held, _)| !is_held);
            }
        }
    }

    fn flush(&self) {}
}

/// Sends the crate's log to standard error.
pub fn report_compilations() {
    log::set_logger(&COMPILATIONS).unwrap();
    log::set_max_level(log::LevelFilter::Debug);
}

/// The names of the kernels that a child has compiled, in alphabetical order.
pub fn compiled(errors: &str) -> Vec<&str> {
    let mut names: Vec<_> = lines_after("compiled", errors).iter().filter_map(|line| line.split(' ').next()).collect();
    names.sort();
    names
}

fn attend(device: &Device) -> (Tensor<4>, Tensor<4>) {
    // Only with many tiles is none of them split.
    let x = Tensor::<4>::empty([16, 64, 256, 32], (device, DType::BF16));
    let x = if x.is_autodiff() { x.require_grad() } else { x };
    (Attention::new().mask(Mask::causal()).forward(x.clone(), x.clone(), x.clone()), x)
}

pub fn play(scene: &str) {
    let device = Device::default();
    match scene {
        "inference" => assert!(attend(&device).0.try_into_data().is_ok()),
        // The process ends while the backward kernels are still being compiled.
        "forward" => assert!(attend(&device.autodiff()).0.try_into_data().is_ok()),
        "dry" => {
            let _dry_run = DryRun::new();
            let _out = attend(&device);
            device.sync().unwrap();
        }
        "held" => thread::scope(|scope| {
            COMPILATIONS.change(|(is_held, _)| *is_held = true);
            scope.spawn(|| {
                let (out, x) = attend(&device.clone().autodiff());
                assert!(x.grad(&out.backward()).unwrap().try_into_data().is_ok());
            });
            // No compiler has returned, so all four ran side by side. The device still serves this thread.
            COMPILATIONS.wait_until(|(_, ended)| ended >= 4);
            assert!(Tensor::<1>::ones([8], &device).try_into_data().is_ok());
            COMPILATIONS.change(|(is_held, _)| *is_held = false);
        }),
        _ => panic!("there is no scene {scene}"),
    }
}

const FORWARD: &str = "attention_ampere_forward";
const BOTH_PASSES: [&str; 4] =
    ["attention_ampere_backward", FORWARD, "attention_ampere_postprocess", "attention_preprocess"];

/// What a scene compiles, and how many launches it makes.
fn assert_scene(scene: &str, kernels: &[&str], launches: usize) {
    let [_, errors] = output_of(&mut child(89, &format!("first {scene}")));
    assert_eq!(compiled(&errors), kernels, "{errors}");
    assert_eq!(lines_after("launched", &errors).len(), launches, "{errors}");
}

pub fn trials() -> Vec<Trial> {
    vec![
        trial("first_calls::inference_compiles_no_backward", || assert_scene("inference", &[FORWARD], 1)),
        trial("first_calls::backward_compiles_with_the_forward", || assert_scene("forward", &BOTH_PASSES, 1)),
        trial("first_calls::dry_run_compiles_and_launches_nothing", || assert_scene("dry", &[FORWARD], 0)),
        trial("first_calls::compilers_run_side_by_side_and_leave_the_device_free", || {
            assert_scene("held", &BOTH_PASSES, 4);
        }),
    ]
}
