//! A GPU with its compiler and its kernels.

use super::{
    blas::Blas,
    compiled::{Compiled, Launchable},
    compiler::Compiler,
    driver::Device,
    server::{self, LibraryProduct},
    settings::Settings,
};
use crate::launch::{gemm::Gemm, kernel::OwnKernel, setup_error::SetupError, target::Target};
use cubecl::prelude::*;
use cubecl_common::hash::StableHasher;
use std::{
    collections::HashMap,
    hash::Hash,
    sync::{LazyLock, Mutex, OnceLock, PoisonError},
    thread,
};

/// Older cards take their scalars in a buffer and not as arguments. They are left to CubeCL's own launch.
const OLDEST_CAPABILITY: u32 = 70;

/// One GPU, and the kernels that it has been asked for. Like CubeCL's own, they stay until the process ends.
pub struct Card {
    compiler: Compiler,
    relay: Client,
    index: u16,
    /// It is loaded for the first product.
    blas: OnceLock<Result<Blas, String>>,
    /// By their hashes.
    kernels: Mutex<HashMap<u128, Vec<&'static Compiled>>>,
}

type Opened = OnceLock<Option<Result<Card, SetupError>>>;

impl Card {
    /// `None` if CubeCL launches the kernels on this device.
    pub fn of(client: &Client) -> Result<Option<&'static Self>, SetupError> {
        static CARDS: LazyLock<Mutex<HashMap<u16, &'static Opened>>> = LazyLock::new(Mutex::default);
        let Some(index) = server::card_index(client) else { return Ok(None) };
        let mut cards = CARDS.lock().unwrap_or_else(PoisonError::into_inner);
        let opened: &Opened = cards.entry(index).or_insert_with(|| Box::leak(Box::default()));
        // Opening a card waits for its thread, which must not hold up the others.
        drop(cards);
        opened
            .get_or_init(|| Self::open(client, index).transpose())
            .as_ref()
            .map(Result::as_ref)
            .transpose()
            .map_err(Clone::clone)
    }

    fn open(client: &Client, index: u16) -> Result<Option<Self>, SetupError> {
        let device = Device::open(index)?;
        if device.capability < OLDEST_CAPABILITY {
            return Ok(None);
        }
        let compiler = Compiler::new(&device, Settings::from_environment()?)?;
        Ok(Some(Self {
            compiler,
            relay: server::start_relay(client, device),
            index,
            blas: OnceLock::new(),
            kernels: Mutex::default(),
        }))
    }

    pub fn target(&self) -> Target {
        self.compiler.target
    }

    /// Starts to compile `kernel`, unless this card has met it before.
    pub fn compile<K: OwnKernel + PartialEq + Hash>(&'static self, kernel: K) -> &'static Compiled {
        let hash = StableHasher::hash_one(&kernel);
        let mut kernels = self.kernels.lock().unwrap_or_else(PoisonError::into_inner);
        let alike = kernels.entry(hash).or_default();
        alike.iter().copied().find(|known| known.is(&kernel)).unwrap_or_else(|| {
            let started = Compiled::start(&self.compiler, Box::new(kernel));
            alike.push(started);
            started
        })
    }

    /// The number of the graph that this thread's stream is recording, if it is.
    pub fn recording(&self, client: &Client) -> Result<Option<u64>, ()> {
        server::recording(client).ok_or(())
    }

    fn blas(&self) -> Result<&Blas, &str> {
        let find = || {
            let device = Device::open(self.index).map_err(|error| error.to_string())?;
            device.make_current("cuBLASLt").map_err(|error| error.to_string()).and_then(|()| Blas::find())
        };
        // The caller's thread keeps whichever context it has.
        let found =
            self.blas.get_or_init(|| thread::scope(|scope| scope.spawn(find).join().expect("it does not panic")));
        found.as_ref().map_err(String::as_str)
    }

    /// Why the card cannot [multiply](Self::multiply), if it cannot.
    pub fn check_blas(&self) -> Result<(), &str> {
        self.blas().map(drop)
    }

    /// As [`Self::launch`], for a product of cuBLASLt's.
    pub fn multiply(&'static self, gemm: Gemm, arguments: KernelLauncher) {
        let product = LibraryProduct(self.blas().expect("the caller has checked it"), gemm);
        arguments.launch(CubeCount::new_single(), product, &self.relay);
    }

    /// Queues a launch, behind all that this thread has queued through CubeCL.
    pub fn launch(&self, kernel: &'static Compiled, grid: CubeCount, arguments: KernelLauncher) {
        arguments.launch(grid, Launchable(kernel), &self.relay);
    }
}
