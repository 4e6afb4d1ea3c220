//! Comparing Burn modules.

use super::{Array, Target, relative_error};
use burn::{
    module::{Module, ModuleVisitor, Param},
    store::ModuleRecord,
    tensor::{Gradients, Tensor},
};

struct Collector<'a> {
    gradients: Option<&'a Gradients>,
    values: Vec<f64>,
}

impl ModuleVisitor for Collector<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let tensor = self.gradients.map_or(param.val(), |all| param.grad(all).expect("every weight has a gradient"));
        self.values.extend(Array::of(tensor).values);
    }
}

fn collect(module: &impl Module, gradients: Option<&Gradients>) -> Array {
    let mut collector = Collector { gradients, values: Vec::new() };
    module.visit(&mut collector);
    Array { shape: vec![collector.values.len()], values: collector.values }
}

/// All of them, one after the other.
pub fn weights_of(module: &impl Module) -> Array {
    collect(module, None)
}

pub fn gradients_of(module: &impl Module, gradients: &Gradients) -> Array {
    collect(module, Some(gradients))
}

/// Through the bytes of a saved record.
pub fn copy_into<M: Module>(target: M, source: &impl Module) -> M {
    // Weights are drawn when first used, and a clone would draw others.
    weights_of(source);
    target.load_record(ModuleRecord::from_bytes(source.clone().into_record().into_bytes().unwrap()).unwrap())
}

/// For results of whole f32 models. On a GPU, several products in a row round to TF32.
#[track_caller]
pub fn assert_models_agree(target: &Target, got: &Array, expected: &Array) {
    let error = relative_error(got, expected);
    assert!(error < if target.is_gpu { 2f64.powi(-8) } else { 1e-5 }, "off by {error}");
}
