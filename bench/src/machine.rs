//! What Linux says of this machine and its processes.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};

fn field(file: &str, name: &str) -> Result<String> {
    let text = fs::read_to_string(file).with_context(|| format!("cannot read {file}"))?;
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.trim_start().strip_prefix(':'));
    Ok(value.with_context(|| format!("{file} has no {name}"))?.trim().to_owned())
}

pub fn describe() -> Result<String> {
    let model = field("/proc/cpuinfo", "model name").unwrap_or_else(|_| std::env::consts::ARCH.to_owned());
    Ok(format!("{} cores of {model}", std::thread::available_parallelism()?))
}

/// The time that these processes have run for.
pub fn cpu_time(processes: &[i32]) -> Duration {
    let threads = processes.iter().flat_map(|id| fs::read_dir(format!("/proc/{id}/task"))).flatten().flatten();
    let stats = threads.flat_map(|thread| fs::read_to_string(thread.path().join("schedstat")));
    Duration::from_nanos(stats.filter_map(|stat| stat.split(' ').next()?.parse::<u64>().ok()).sum())
}

pub fn parent_of(process: i32) -> Result<i32> {
    Ok(field(&format!("/proc/{process}/status"), "PPid")?.parse()?)
}

/// The time that this process and its children have run for, including those that have ended. Linux counts it in hundredths of a second.
pub fn cpu_time_with_children(parent: i32) -> Duration {
    let ticks = |entry: fs::DirEntry| {
        let stat = fs::read_to_string(entry.path().join("stat")).ok()?;
        // After the name come the state and the parent, and later the times of the process and of the children that it has waited for.
        let fields: Vec<&str> = stat.rsplit_once(") ")?.1.split(' ').collect();
        let is_counted = [stat.split(' ').next()?, fields.get(1)?].contains(&&*parent.to_string());
        is_counted.then(|| fields.iter().skip(11).take(4).filter_map(|it| it.parse::<u64>().ok()).sum::<u64>())
    };
    let is_process = |entry: &fs::DirEntry| entry.file_name().to_str().is_some_and(|name| name.parse::<u32>().is_ok());
    Duration::from_millis(
        10 * fs::read_dir("/proc").into_iter().flatten().flatten().filter(is_process).filter_map(ticks).sum::<u64>(),
    )
}

/// A process's memory in MB: `VmRSS` for now, or `VmHWM` for its peak.
pub fn memory(process: u32, which: &str) -> Result<f64> {
    Ok(field(&format!("/proc/{process}/status"), which)?.trim_end_matches(" kB").parse::<f64>()? / 1024.0)
}
