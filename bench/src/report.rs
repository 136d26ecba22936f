//! The comparison as a table and a chart.

use crate::compare::{Engine, Measured, Workload};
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

    fn fastest(&self, among: impl Fn(Engine) -> bool) -> Option<f64> {
        self.speeds().filter(|(engine, _)| among(*engine)).map(|(_, speed)| speed).reduce(f64::max)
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

pub fn table(rows: &[Row]) -> String {
    let line = |head: String, cells: Vec<String>, ratio: &str| {
        format!("{head:<23}{}{ratio:>21}\n", cells.iter().map(|cell| format!("{cell:>20}")).collect::<String>())
    };
    let engines = rows.iter().take(1).flat_map(|row| &row.cells).map(|(engine, _)| name(engine));
    let mut table = line(String::new(), engines.collect(), "to the fastest peer");
    for row in rows {
        let speeds = row.fastest(|it| it == Engine::Durable).zip(row.fastest(|it| it != Engine::Durable));
        let ratio = speeds.map(|(ours, theirs)| format!("{:.2}x", ours / theirs)).unwrap_or_default();
        let cells = row.cells.iter().map(|(_, rounds)| row.cell(rounds)).collect();
        table += &line(format!("{:<10}{}", name(&row.workload), row.unit()), cells, &ratio);
    }
    table
}

pub fn chart(rows: &[Row]) -> String {
    let mut chart = "Speed (longer is faster)\n".to_owned();
    for row in rows {
        let (fastest, mut label) = (row.fastest(|_| true).unwrap_or(1.0), name(&row.workload));
        for (engine, speed) in row.speeds() {
            let bar = "█".repeat((LONGEST_BAR * speed / fastest).ceil() as usize);
            chart += &format!("{:<10}{:<9}{bar}\n", std::mem::take(&mut label), name(&engine));
        }
    }
    chart
}
