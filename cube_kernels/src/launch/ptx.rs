//! Inline PTX: how an instruction is written, and the few that any kernel may need.

use super::target::target_of;
use cubecl::{
    frontend::branch::if_expand,
    intrinsic,
    ir::{
        AddressSpace, ExpandValue,
        dialect::{InlineAsmOp, MemoryClobbers},
        pliron::{r#type::TypeHandle, value::Value},
    },
    prelude::*,
};

/// Says nothing of global memory: `address_of` names the buffers that a kernel touches. A failed
/// launch marks those that it may have written, and an input must not be among them.
pub fn shared_memory_clobbers() -> MemoryClobbers {
    let shared = || vec![AddressSpace::Shared].into();
    MemoryClobbers::Explicit { reads_spaces: shared(), writes_spaces: shared() }
}

/// What the compilers above ptxas may do with an instruction.
#[derive(Clone, Copy, PartialEq)]
pub enum Effect {
    /// Move it, merge it or drop it.
    Pure,
    /// Keep it, in order with other such instructions.
    Ordered,
    /// Also keep it in order with ordinary loads and stores.
    Memory,
}

/// Unlike `gpu_asm!`, this takes text made at compile time, and reads mutable variables where that
/// would pass their address. `$0` is the result if there is one, and the inputs follow.
fn instruction(
    scope: &Scope,
    effect: Effect,
    text: String,
    result: Option<TypeHandle>,
    inputs: &[ExpandValue],
) -> InlineAsmOp {
    let values = inputs.iter().map(|input| input.read_value(scope)).collect();
    let op = InlineAsmOp::new(
        scope.ctx_mut(),
        result.into_iter().collect(),
        result.iter().map(|_| RegSpec::Inferred).collect(),
        text,
        if effect == Effect::Memory { shared_memory_clobbers() } else { MemoryClobbers::Nomem },
        values,
        inputs.iter().map(|_| InputSpec::new(InputKind::In, RegSpec::Inferred)).collect(),
    );
    if effect == Effect::Pure {
        op.set_pure(scope.ctx());
    }
    scope.register(&op);
    op
}

pub fn run(scope: &Scope, effect: Effect, text: impl Into<String>, inputs: &[ExpandValue]) {
    instruction(scope, effect, text.into(), None, inputs);
}

pub fn evaluate<T: CubePrimitive>(
    scope: &Scope,
    effect: Effect,
    text: impl Into<String>,
    inputs: &[ExpandValue],
) -> NativeExpand<T> {
    let op = instruction(scope, effect, text.into(), Some(T::__expand_as_type(scope)), inputs);
    op.results(scope.ctx())[0].into()
}

/// The f16 of these bits.
#[cube]
pub(super) fn widen_f16(bits: u16) -> f32 {
    intrinsic!(|scope| evaluate(scope, Effect::Pure, "cvt.f32.f16 $0, $1;", &[bits.expand]))
}

/// The bits of the nearest f16.
#[cube]
pub(super) fn round_to_f16(value: f32) -> u16 {
    intrinsic!(|scope| evaluate(scope, Effect::Pure, "cvt.rn.f16.f32 $0, $1;", &[value.expand]))
}

/// Adds atomically to the element of type `dtype` at `pointer`, in global memory. CubeCL's own add takes any
/// address, which ptxas makes a dozen branches of.
pub(super) fn add_to_global(scope: &Scope, pointer: Value, dtype: ElemType, value: ExpandValue) {
    let text = format!("{{ .reg .u64 at; cvta.to.global.u64 at, $0; red.global.add.{dtype} [at], $1; }}");
    let specs = [InputKind::MemInout, InputKind::In].map(|kind| InputSpec::new(kind, RegSpec::Inferred));
    let inputs = vec![pointer, value.read_value(scope)];
    scope.register(&InlineAsmOp::new(
        scope.ctx_mut(),
        vec![],
        vec![],
        text,
        shared_memory_clobbers(),
        inputs,
        specs.into(),
    ));
}

/// Waits until the kernel before this one has ended, and reads the clock. No compiler can know that before the wait.
fn wait_for_previous_kernel(scope: &Scope, lets_next_start: bool) -> NativeExpand<u64> {
    let signal = if lets_next_start { "griddepcontrol.launch_dependents;" } else { "" };
    evaluate(scope, Effect::Memory, format!("griddepcontrol.wait; {signal} mov.u64 $0, %%clock64;"), &[])
}

#[cube]
fn is_time(clock: u64) -> bool {
    clock != u64::MAX
}

/// Emits the `body` of a kernel that is launched as a programmatic dependent.
///
/// The compilers take a buffer that a kernel only reads to be constant, and may move its loads above the wait. They
/// cannot move them above a branch that depends on it.
pub(super) fn after_previous_kernel(scope: &Scope, publishes: bool, body: impl FnOnce(&Scope)) {
    if_expand(scope, is_time::expand(scope, wait_for_previous_kernel(scope, !publishes)), body);
    if publishes {
        run(scope, Effect::Memory, "fence.acq_rel.gpu;", &[]);
    }
}

/// The wait of an [early](super::Manner::Early) kernel. It gives `value` back, and every later load that is not inline
/// PTX must depend on that, for the reason above. `count` is not negative, and ptxas cannot put its work off until afterwards.
#[cube]
pub fn after_wait(value: i32, count: i32) -> i32 {
    intrinsic!(|scope| {
        if !target_of(scope).is_some_and(|target| target.has_dependent_launch) {
            return value;
        }
        let text = "{ .reg .pred p; .reg .u64 clock; setp.ne.s32 p, $2, -2147483648; \
                    @p griddepcontrol.wait; @p griddepcontrol.launch_dependents; \
                    mov.u64 clock, %%clock64; setp.ne.s64 p, clock, -1; selp.b32 $0, $1, 0, p; }";
        evaluate(scope, Effect::Memory, text, &[value.expand, count.expand])
    })
}
