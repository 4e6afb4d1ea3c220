//! The fusion side: queues each pass as one custom operation, without draining the stream.

use super::{FusedAttention, custom::Operation};
use crate::check::real_dtype;
use burn::tensor::{DType, Shape};
use burn_flash_attention_kernels::{Call, Gradients, Incoming, Inputs, Outputs, Refusal, may_hurry};
use burn_fusion::{
    Fusion, FusionBackend, FusionRuntime, FusionTensor,
    client::GlobalFusionClient,
    custom::{OperationFn, StreamId},
};
use burn_ir::{CustomOpIr, HandleContainer, OperationIr, TensorIr};
use std::sync::Arc;

type Handles<B> = HandleContainer<<<B as FusionBackend>::FusionRuntime as FusionRuntime>::FusionHandle>;

/// Queues `run`, which makes tensors of the shapes and types `outputs` out of `inputs`.
fn queue<B: FusionBackend>(
    client: &GlobalFusionClient<B::FusionRuntime>,
    name: &'static str,
    is_urgent: bool,
    inputs: Vec<TensorIr>,
    outputs: Vec<(Shape, DType)>,
    run: impl Fn(&mut Handles<B>) -> Vec<B::FloatTensorPrimitive> + Send + Sync + 'static,
) -> std::vec::IntoIter<FusionTensor<B::FusionRuntime>> {
    let outputs: Vec<_> = outputs
        .into_iter()
        .map(|(shape, dtype)| TensorIr::uninit(client.create_empty_handle(), shape, dtype))
        .collect();
    let description = OperationIr::Custom(CustomOpIr::new(name, &inputs, &outputs));
    let operation = OperationFn(move |handles: &mut Handles<B>| {
        for (output, tensor) in outputs.iter().zip(run(handles)) {
            handles.register_float_tensor::<B>(&output.id, tensor);
        }
        Ok(())
    });
    let results = client.register(StreamId::current(), description, operation);
    if is_urgent {
        client.flush_queue();
    }
    results.into_iter()
}

/// Queues `run`, which makes the output and then tensors of the shapes and types `others`.
fn queue_forward<B: FusionBackend>(
    call: &Arc<Call>,
    inputs: Inputs<FusionTensor<B::FusionRuntime>>,
    mut others: Vec<(Shape, DType)>,
    run: impl Fn(&Arc<Call>, Inputs<B::FloatTensorPrimitive>) -> Vec<B::FloatTensorPrimitive> + Send + Sync + 'static,
) -> std::vec::IntoIter<FusionTensor<B::FusionRuntime>> {
    let (call, client, mut out_shape) = (call.clone(), inputs.q.client.clone(), inputs.q.shape.clone());
    let last_axis = out_shape.num_dims() - 1;
    out_shape[last_axis] = call.problem.value_size;
    others.insert(0, (out_shape, inputs.q.dtype));
    let inputs = inputs.map(FusionTensor::into_ir);
    let described = inputs.iter().cloned().collect();
    queue::<B>(&client, "flash_attention", may_hurry(), described, others, move |handles| {
        run(&call, inputs.clone().map(|tensor| handles.get_float_tensor::<B>(&tensor)))
    })
}

fn next<T>(results: &mut impl Iterator<Item = T>) -> T {
    results.next().expect("an operation gives the outputs that it declared")
}

// One tensor may stand in several places, as in self-attention on `x, x, x`. Only the last of them
// to be described can own it, so the tensors are always fetched in the order they were described.
impl<B: FusionBackend + FusedAttention> FusedAttention for Fusion<B> {
    fn attend(
        call: &Arc<Call>,
        inputs: Inputs<FusionTensor<B::FusionRuntime>>,
    ) -> Outputs<FusionTensor<B::FusionRuntime>> {
        let (problem, real) = (&call.problem, real_dtype(inputs.q.dtype));
        let totals = vec![(problem.row_shape().into(), real), (problem.normalizer_shape().into(), real)];
        let mut results = queue_forward::<B>(call, inputs, totals, |call, inputs| {
            let Outputs { out, lse, normalizer } = B::attend(call, inputs);
            vec![out, lse, normalizer]
        });
        Outputs { out: next(&mut results), lse: next(&mut results), normalizer: next(&mut results) }
    }

    fn attend_for_output(
        call: &Arc<Call>,
        inputs: Inputs<FusionTensor<B::FusionRuntime>>,
    ) -> FusionTensor<B::FusionRuntime> {
        next(&mut queue_forward::<B>(call, inputs, Vec::new(), |call, inputs| vec![B::attend_for_output(call, inputs)]))
    }

    fn attend_backward(
        call: &Arc<Call>,
        inputs: Inputs<FusionTensor<B::FusionRuntime>>,
        saved: Outputs<FusionTensor<B::FusionRuntime>>,
        incoming: Incoming<FusionTensor<B::FusionRuntime>>,
        learned: &[usize],
    ) -> Gradients<FusionTensor<B::FusionRuntime>> {
        let (call, client, learned) = (call.clone(), inputs.q.client.clone(), learned.to_vec());
        let real = real_dtype(inputs.q.dtype);
        let of_inputs = [&inputs.q, &inputs.k, &inputs.v].map(|input| (input.shape.clone(), input.dtype));
        let outputs = of_inputs
            .into_iter()
            .chain(learned.iter().map(|&capture| (inputs.captures[capture].shape.clone(), real)))
            .collect();
        let (inputs, saved, incoming) =
            (inputs.map(FusionTensor::into_ir), saved.map(FusionTensor::into_ir), incoming.map(FusionTensor::into_ir));
        let described = inputs
            .iter()
            .chain([&saved.out, &saved.lse, &saved.normalizer, &incoming.out])
            .chain(&incoming.lse)
            .cloned()
            .collect();
        let mut results =
            queue::<B>(&client, "flash_attention_backward", may_hurry(), described, outputs, move |handles| {
                let mut fetch = |tensor: TensorIr| handles.get_float_tensor::<B>(&tensor);
                let (inputs, saved, incoming) =
                    (inputs.clone().map(&mut fetch), saved.clone().map(&mut fetch), incoming.clone().map(&mut fetch));
                let Gradients { q, k, v, captures } = B::attend_backward(&call, inputs, saved, incoming, &learned);
                [q, k, v].into_iter().chain(captures).collect()
            });
        Gradients { q: next(&mut results), k: next(&mut results), v: next(&mut results), captures: results.collect() }
    }

    fn custom(
        operation: &Arc<Operation>,
        inputs: Vec<FusionTensor<B::FusionRuntime>>,
    ) -> Vec<FusionTensor<B::FusionRuntime>> {
        let (client, own) = (inputs[0].client.clone(), operation.clone());
        let described: Vec<_> = inputs.into_iter().map(FusionTensor::into_ir).collect();
        let results = queue::<B>(
            &client,
            operation.name,
            operation.is_urgent,
            described.clone(),
            operation.outputs.clone(),
            move |handles| {
                B::custom(&own, described.iter().map(|input| handles.get_float_tensor::<B>(input)).collect())
            },
        );
        results.collect()
    }

    /// Drains the stream: any queued op may read the target's memory, under any name.
    fn overwrite(
        target: FusionTensor<B::FusionRuntime>,
        source: FusionTensor<B::FusionRuntime>,
    ) -> Result<(), Refusal> {
        let client = target.client.clone();
        B::overwrite(client.resolve_tensor_float::<B>(target), client.resolve_tensor_float::<B>(source))
    }
}
