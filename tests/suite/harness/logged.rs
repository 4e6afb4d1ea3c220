//! Hearing the crate's warnings.

use std::sync::{Mutex, Once};

struct Warnings(Mutex<Vec<String>>);

impl log::Log for Warnings {
    fn enabled(&self, metadata: &log::Metadata<'_>) -> bool {
        metadata.target().starts_with("burn_flash_attention")
    }

    fn log(&self, record: &log::Record<'_>) {
        if self.enabled(record.metadata()) {
            self.0.lock().unwrap().push(record.args().to_string());
        }
    }

    fn flush(&self) {}
}

/// Those that are logged during `work`.
pub fn warnings(work: impl FnOnce()) -> Vec<String> {
    static HEARD: Warnings = Warnings(Mutex::new(Vec::new()));
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| log::set_logger(&HEARD).unwrap());
    log::set_max_level(log::LevelFilter::Warn);
    HEARD.0.lock().unwrap().clear();
    work();
    std::mem::take(&mut HEARD.0.lock().unwrap())
}
