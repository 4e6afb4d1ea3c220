//! The example that runs Burn's trainer on packs.

#[path = "../../../examples/train_packed/data.rs"]
mod data;
#[path = "../../../examples/train_packed/model.rs"]
mod model;
#[path = "../../../examples/train_packed/run.rs"]
mod run;
#[path = "../../../examples/train_packed/silent.rs"]
mod silent;

use crate::harness::{
    Array, Pack, Target, assert_equal, assert_models_agree, copy_into, gradients_of, launched, weights_of,
};
use burn::{
    data::dataloader::batcher::Batcher,
    optim::{AdamWConfig, SgdConfig},
    tensor::DType,
    train::{ExecutionStrategy, InferenceStep, Learner, MultiDeviceOptim},
};
use burn_flash_attention::{Attention, Mask};
use data::{Document, Packer, documents};
use model::Decoder;
use run::{Run, last_checkpoint};
use std::path::Path;

tests! {
    Models: inside_the_compiler;
    Engines: a_pack_leaves_fusion_unbroken;
    Host: resumed_run_equals_an_unbroken_one;
}

const WIDTH: usize = 16;

/// Two batches of two, with equally many tokens.
fn texts() -> Vec<Document> {
    documents("packed rows\n\nno pads\n\nof a kind\n\ntwo batch", 64)
}

fn run<'a>(folder: &'a Path, texts: &'a [Document], strategy: ExecutionStrategy) -> Run<'a> {
    Run {
        folder,
        training: texts,
        validation: &texts[..2],
        batch_size: 2,
        epochs: 1,
        resume: None,
        strategy,
        prints_summary: false,
    }
}

/// One step of plain descent at a rate of one subtracts the gradients. They are those of two workers, with fusion
/// and gradient checkpointing, and must be those of Flex with none of that.
fn inside_the_compiler(target: &Target) {
    let (host, texts) = (Target::reference().device, texts());
    let plain = Decoder::new(WIDTH, 1, &host);
    let model = copy_into(Decoder::new(WIDTH, 1, &target.device.clone().gradient_checkpointing()), &plain);
    let [first, second] =
        [0, 2].map(|first| InferenceStep::step(&plain, Packer.batch(texts[first..first + 2].into(), &host)).loss);
    let expected = gradients_of(&plain, &(first + second).backward());

    let (folder, strategy) = (
        tempfile::tempdir().unwrap(),
        ExecutionStrategy::multi(vec![target.device.clone(); 2], MultiDeviceOptim::OptimMainDevice),
    );
    let trained =
        run(folder.path(), &texts, strategy).train(Learner::new(model, SgdConfig::new().init(), 1.0)).unwrap();
    let steps =
        weights_of(&plain).values.into_iter().zip(weights_of(&trained).values).map(|(before, after)| before - after);
    assert_models_agree(target, &Array { values: steps.collect(), ..expected.clone() }, &expected);
}

/// The ops on either side of the call still become one kernel each.
fn a_pack_leaves_fusion_unbroken(target: &Target) {
    let device = target.plain_device();
    let (x, packing) =
        (Array::random(&[70, 2, 16], 1).tensor::<3>(&device, DType::F16), Pack::of(&[30, 40]).packing(&device));
    let (_out, mut kernels) = launched(target, || {
        let q = (x.clone() * 0.5 + 1.0).tanh();
        (target.forced(Attention::new().mask(Mask::causal())).forward_packed(q, x.clone(), x.clone(), &packing) * 2.0
            + 1.0)
            .exp()
    });
    kernels.retain(|&name| name != "attention_zero");
    assert!(matches!(kernels[..], [_, "attention_schedule", ours, _] if ours.ends_with("_forward")), "{kernels:?}");
}

fn resumed_run_equals_an_unbroken_one(target: &Target) {
    let (texts, device) = (texts(), target.device.clone().gradient_checkpointing());
    let start = Decoder::new(WIDTH, 1, &device);
    let train = |folder: &Path, model: Decoder, epochs: usize| {
        let run = Run {
            epochs,
            resume: last_checkpoint(folder),
            ..run(folder, &texts, ExecutionStrategy::single(device.clone()))
        };
        weights_of(&run.train(Learner::new(model, AdamWConfig::new().init(), 0.01)).unwrap())
    };
    let copy = || copy_into(Decoder::new(WIDTH, 1, &device), &start);
    let [whole, broken] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let expected = train(whole.path(), copy(), 3);
    assert_ne!(train(broken.path(), copy(), 2), expected);
    assert_eq!(last_checkpoint(broken.path()), Some(2));
    assert_equal(&train(broken.path(), Decoder::new(WIDTH, 1, &device), 3), &expected);
}
