//! The `durable` command, with which an operator inspects and changes runs, queues and schedules from a terminal.
//!
//! This is a top layer, built on `admin`: it parses arguments, calls `admin` or the engine, and prints the answer. It
//! also serves `dashboard`. Nothing else in the library depends on it. The command's arguments and output are a public
//! interface, but this module is not.

mod actions;
mod arguments;
mod fleet;
mod input;
mod operate;
mod preview;
mod problem;
mod runs;
mod screen;
mod serve;
mod show;
mod talk;
mod watch;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use sqlx::PgPool;
use sqlx::postgres::{PgConnectOptions, PgPoolOptions};

use crate::admin::Admin;
use crate::{Builder, Engine};
use arguments::{Arguments, Command, Database};
use problem::{Code, Problem, Result};
use screen::Screen;

/// Runs the command with the process's arguments.
pub fn main() -> ExitCode {
    let arguments = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        Err(error) => return problem::report_usage(&error),
    };
    let screen = Screen { json: arguments.json };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(|error| Problem::new(Code::Failed, format!("cannot start a runtime: {error}")));
    match runtime.and_then(|runtime| runtime.block_on(run(arguments, screen))) {
        Ok(()) => ExitCode::SUCCESS,
        Err(problem) => problem.report(screen),
    }
}

async fn run(Arguments { database, command, .. }: Arguments, screen: Screen) -> Result {
    match command {
        Command::List(list) => runs::list(&database.admin().await?, screen, list).await,
        Command::Count(filter) => runs::count(&database.admin().await?, screen, &filter.build()).await,
        Command::Problems(filter) => runs::problems(&database.admin().await?, screen, &filter.build()).await,
        Command::Running => fleet::running(&database.admin().await?, screen).await,
        Command::Show(show) => show::show(&database.admin().await?, screen, &show).await,
        Command::Payload(payload) => runs::payload(&database.admin().await?, screen, payload).await,
        Command::Watch(watch) => watch::watch(&database.admin().await?, screen, &watch).await,
        Command::Export(selection) => runs::export(&database.admin().await?, screen, &selection).await,
        Command::Start(start) => actions::start(&database, screen, start).await,
        Command::Act(act) => actions::act(&database, screen, act).await,
        Command::Request(request) => talk::request(&database, screen, request).await,
        Command::Complete(complete) => talk::complete(&database, screen, complete).await,
        Command::Workflows { action } => operate::workflows(&database.admin().await?, screen, action).await,
        Command::Queues { action } => operate::queues(&database.admin().await?, screen, action).await,
        Command::Schedules { action } => operate::schedules(&database.admin().await?, screen, action).await,
        Command::Actions { action } => operate::actions(&database.admin().await?, screen, action).await,
        Command::RateLimits => fleet::rate_limits(&database.admin().await?, screen).await,
        Command::Gauges => fleet::gauges(&database.admin().await?, screen).await,
        Command::Workers => fleet::workers(&database.admin().await?, screen).await,
        Command::Doctor => fleet::doctor(&database, screen).await,
        Command::Dashboard(options) => serve::serve(&database, screen, options).await,
        Command::Migrate { print: true } => screen.raw(&crate::migration_sql(&database.schema)?),
        Command::Migrate { print: false } => {
            database.builder()?.migrate().await.map_err(|error| database.explain(error))?;
            screen.done(&format!("The schema {:?} is up to date.", database.schema))
        }
        Command::Distribute { yes } => {
            screen.confirm(&format!("Distribute the schema {:?}, which cannot be undone?", database.schema), yes)?;
            database.builder()?.distribute().await.map_err(|error| database.explain(error))?;
            screen.done(&format!("The schema {:?} is distributed.", database.schema))
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "durable", &mut script);
            screen.raw(&String::from_utf8_lossy(&script))
        }
    }
}

impl Database {
    fn pool(&self) -> Result<PgPool> {
        let url = self.database_url.as_deref().map(str::trim).filter(|url| !url.is_empty());
        let url = url.ok_or_else(|| Problem::usage("name the database with DATABASE_URL or --database-url"))?;
        if !url.starts_with("postgres://") && !url.starts_with("postgresql://") {
            return Err(Problem::usage("the database URL must begin with postgres://"));
        }
        let options = url.parse::<PgConnectOptions>().map_err(|error| {
            let cause = std::error::Error::source(&error).unwrap_or(&error);
            Problem::usage(format!("the database URL is not valid: {cause}. Percent-encode any / ? # in its password"))
        })?;
        // sqlx sets `extra_float_digits` at login, which PgBouncer refuses. Postgres's default is already exact.
        Ok(PgPoolOptions::new().max_connections(2).connect_lazy_with(options.extra_float_digits(None)))
    }

    fn builder(&self) -> Result<Builder> {
        Ok(Engine::builder(self.pool()?).schema(&self.schema).auto_migrate(false))
    }

    async fn admin(&self) -> Result<Admin> {
        Ok(self.builder()?.launch().await.map_err(|error| self.explain(error))?.admin())
    }

    /// Adds the URL, without its password, to a database error, so that the user sees which database was tried.
    fn explain(&self, error: crate::Error) -> Problem {
        match (&error, &self.database_url) {
            (crate::Error::Database(cause), Some(url)) => {
                let cause = cause.as_database_error().map_or_else(|| cause.to_string(), |it| it.message().to_owned());
                Problem::new(Code::Database, format!("cannot use {}: {cause}", problem::redact_url(url)))
            }
            _ => error.into(),
        }
    }
}
