//! The process's CPU time and memory for `/metrics`, on Linux. They have the names that every
//! Prometheus client library uses, so existing dashboards show them.

use rustix::time::{ClockId, clock_gettime};

/// Appends the metrics to `text`, in the OpenMetrics text format.
pub(super) fn render(text: &mut String) {
    *text += &format!(
        "# HELP process_cpu_seconds User and system CPU time.\n\
         # TYPE process_cpu_seconds counter\n\
         process_cpu_seconds_total {}\n",
        cpu_seconds()
    );
    if let Some(bytes) = resident_bytes() {
        *text += &format!(
            "# HELP process_resident_memory_bytes Resident memory.\n\
             # TYPE process_resident_memory_bytes gauge\n\
             process_resident_memory_bytes {bytes}\n"
        );
    }
}

fn cpu_seconds() -> f64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

/// The process's resident memory. `None` if `/proc` cannot be read, as in some sandboxes.
fn resident_bytes() -> Option<f64> {
    let statm = std::fs::read_to_string("/proc/self/statm").ok()?;
    // The second number in that file is the count of resident pages.
    let pages: f64 = statm.split(' ').nth(1)?.parse().ok()?;
    Some(pages * rustix::param::page_size() as f64)
}
