//! A kernel that is being compiled on a thread of its own, or has been.

use super::{
    compiler::Compiler,
    driver::{Device, Function},
    image::Image,
};
use crate::launch::kernel::OwnKernel;
use cubecl::{prelude::*, server::ServerError};
use cubecl_environment::backtrace::BackTrace;
use cubecl_runtime::compiler::CompilationError;
use std::{
    any::Any,
    cell::RefCell,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::OnceLock,
    thread,
};

/// The compilers recurse along a rule's longest chain of operations. Pages that are never touched cost nothing.
const STACK_BYTES: usize = 256 << 20;

pub struct Compiled {
    kernel: Box<dyn OwnKernel>,
    image: OnceLock<Result<Image, String>>,
    /// A load that fails, as on a full card, is tried again at the next launch.
    function: OnceLock<Function>,
}

impl Compiled {
    pub(super) fn start(compiler: &'static Compiler, kernel: Box<dyn OwnKernel>) -> &'static Self {
        let compiled: &Self = Box::leak(Box::new(Self { kernel, image: OnceLock::new(), function: OnceLock::new() }));
        let compile = move || {
            let image = catch_unwind(AssertUnwindSafe(|| compiler.image(&*compiled.kernel)));
            compiled.image.get_or_init(|| {
                image.unwrap_or_else(|panic| {
                    let message = panic.downcast_ref::<String>().map(String::as_str);
                    Err(message.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic").to_owned())
                })
            });
        };
        match thread::Builder::new().name("attention-compile".into()).stack_size(STACK_BYTES).spawn(compile) {
            Ok(_) => Started::add(compiled),
            Err(_) => compile(),
        }
        compiled
    }

    pub(super) fn is<K: OwnKernel + PartialEq>(&self, kernel: &K) -> bool {
        (&*self.kernel as &dyn Any).downcast_ref() == Some(kernel)
    }

    pub(super) fn name(&self) -> &'static str {
        self.kernel.name()
    }

    /// Returns when the compiler has ended, well or not.
    pub fn wait(&self) {
        self.image.wait();
    }

    /// For the device's thread.
    pub(super) fn function(&self, device: &Device) -> Result<&Function, ServerError> {
        if let Some(function) = self.function.get() {
            return Ok(function);
        }
        let name = self.name();
        let image = self.image.wait().as_ref().map_err(|reason| {
            let reason = format!("{name} does not compile: {reason}");
            LaunchError::from(CompilationError::Generic { reason, backtrace: BackTrace::capture() })
        })?;
        let function = device.load(name, image, self.kernel.units(), self.kernel.is_dependent())?;
        Ok(self.function.get_or_init(|| function))
    }
}

/// The compilations that a thread has started, which it waits for as it ends.
///
/// Nothing else waits for a backward kernel that is never launched, and NVRTC crashes if the process tears down its
/// globals under it. The main thread's own are destroyed before those.
#[derive(Default)]
struct Started(RefCell<Vec<&'static Compiled>>);

impl Started {
    fn add(compiled: &'static Compiled) {
        thread_local!(static STARTED: Started = Started::default());
        // Windows stops all other threads before it ends a process, so the wait would never end.
        if cfg!(unix) && STARTED.try_with(|started| started.0.borrow_mut().push(compiled)).is_err() {
            compiled.wait();
        }
    }
}

impl Drop for Started {
    fn drop(&mut self) {
        self.0.get_mut().iter().for_each(|compiled| compiled.wait());
    }
}

/// A compiled kernel, in the form in which CubeCL's client passes one on.
pub(super) struct Launchable(pub &'static Compiled);

impl KernelMetadata for Launchable {
    fn name(&self) -> &'static str {
        self.0.name()
    }

    fn id(&self) -> KernelId {
        self.0.kernel.id()
    }

    fn address_type(&self) -> ElemType {
        self.0.kernel.address_type()
    }
}

impl CubeKernel for Launchable {
    fn define(&self) -> KernelDefinition {
        self.0.kernel.define()
    }
}
