//! The process's CPU time and memory, under the names that every Prometheus client uses.

use std::fmt::Write;

use rustix::time::{ClockId, clock_gettime};

pub(super) fn render(text: &mut String) {
    let cpu = clock_gettime(ClockId::ProcessCPUTime);
    let seconds = cpu.tv_sec as f64 + cpu.tv_nsec as f64 / 1e9;
    let statm = std::fs::read_to_string("/proc/self/statm").unwrap_or_default();
    let pages = statm.split(' ').nth(1).and_then(|pages| pages.parse::<f64>().ok());
    let bytes = pages.map(|pages| pages * rustix::param::page_size() as f64);
    for (name, kind, suffix, help, value) in [
        ("process_cpu_seconds", "counter", "_total", "User and system CPU time", Some(seconds)),
        ("process_resident_memory_bytes", "gauge", "", "Resident memory", bytes),
    ] {
        if let Some(value) = value {
            let _ = writeln!(
                text,
                "# HELP {name} {help}.\n# TYPE {name} {kind}\n{name}{suffix} {value}"
            );
        }
    }
}
