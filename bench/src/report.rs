//! The comparison as tables and a chart.

use crate::compare::{Engine, Measured, Workload};
use crate::latency::Latency;
use crate::load::median;
use crate::name;

const LONGEST_BAR: f64 = 48.0;

pub struct Row {
    pub workload: Workload,
    pub cells: Vec<(Engine, Vec<Measured>)>,
}

fn figure(rounds: &[Measured]) -> f64 {
    median(rounds.iter().map(|round| round.figure).collect())
}

/// The p99, and the rate that was offered.
fn latency(rounds: &[Measured]) -> Option<(f64, f64)> {
    let latencies: Vec<&Latency> = rounds.iter().filter_map(|round| round.latency.as_ref()).collect();
    let (p99s, rates) = latencies.iter().map(|it| (it.p99, it.offered)).unzip();
    (!latencies.is_empty()).then(|| (median(p99s), median(rates)))
}

impl Row {
    fn unit(&self) -> &'static str {
        match self.workload {
            Workload::Direct | Workload::Queued => "workflows/s",
            Workload::Chain => "µs a step",
            Workload::Tx | Workload::TxBatch | Workload::TxHot => "steps/s",
            Workload::Wake => "ms, p50",
        }
    }

    /// For each engine that was measured, a number that is higher if it is faster.
    fn speeds(&self) -> impl Iterator<Item = (Engine, f64)> {
        let power = if matches!(self.workload, Workload::Chain | Workload::Wake) { -1 } else { 1 };
        self.cells.iter().filter(|(_, it)| !it.is_empty()).map(move |(engine, it)| (*engine, figure(it).powi(power)))
    }

    fn cell(&self, rounds: &[Measured]) -> String {
        match (self.workload, rounds) {
            (_, []) => "has none".to_owned(),
            (Workload::Wake, _) => {
                format!("{:.2} ({:.1}% idle)", figure(rounds), median(rounds.iter().filter_map(|it| it.idle).collect()))
            }
            _ => format!("{:.0}", figure(rounds)),
        }
    }
}

fn line(head: &str, cells: impl Iterator<Item = String>, ratio: &str) -> String {
    format!("{head:<23}{}{ratio:>21}\n", cells.map(|cell| format!("{cell:>20}")).collect::<String>())
}

fn heading(rows: &[Row]) -> String {
    let engines = rows.iter().take(1).flat_map(|row| &row.cells).map(|(engine, _)| name(engine));
    line("", engines, "to the fastest peer")
}

/// Durable's speed as a multiple of the fastest peer's.
fn ratio(speeds: impl Iterator<Item = (Engine, f64)>) -> String {
    let (ours, theirs): (Vec<_>, Vec<_>) = speeds.partition(|(engine, _)| *engine == Engine::Durable);
    fastest(ours).zip(fastest(theirs)).map(|(ours, theirs)| format!("{:.2}x", ours / theirs)).unwrap_or_default()
}

fn fastest(speeds: impl IntoIterator<Item = (Engine, f64)>) -> Option<f64> {
    speeds.into_iter().map(|(_, speed)| speed).reduce(f64::max)
}

pub fn table(rows: &[Row]) -> String {
    let mut table = heading(rows);
    for row in rows {
        let cells = row.cells.iter().map(|(_, rounds)| row.cell(rounds));
        table += &line(&format!("{:<10}{}", name(&row.workload), row.unit()), cells, &ratio(row.speeds()));
    }
    table
}

/// `None` if no latency was measured.
pub fn latency_table(rows: &[Row]) -> Option<String> {
    let mut lines = String::new();
    for row in rows.iter().filter(|row| row.cells.iter().any(|(_, rounds)| latency(rounds).is_some())) {
        let speeds = row.cells.iter().filter_map(|(engine, rounds)| Some((*engine, latency(rounds)?.0.recip())));
        let cells = row.cells.iter().map(|(_, rounds)| match latency(rounds) {
            Some((p99, offered)) => format!("{p99:.2} ({offered:.0}/s)"),
            None => "has none".to_owned(),
        });
        lines += &line(&format!("{:<10}ms, p99", name(&row.workload)), cells, &ratio(speeds));
    }
    let title = "Latency of a workflow at half of the engine's own full rate (workflows offered)";
    (!lines.is_empty()).then(|| format!("{title}\n{}{lines}", heading(rows)))
}

pub fn chart(rows: &[Row]) -> String {
    let mut chart = "Speed (longer is faster)\n".to_owned();
    for row in rows {
        let (fastest, mut label) = (fastest(row.speeds()).unwrap_or(1.0), name(&row.workload));
        for (engine, speed) in row.speeds() {
            let bar = "█".repeat((LONGEST_BAR * speed / fastest).ceil() as usize);
            chart += &format!("{:<10}{:<9}{bar}\n", std::mem::take(&mut label), name(&engine));
        }
    }
    chart
}
