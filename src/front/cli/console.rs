//! `console`: a new link to the console of the running gateway.

use std::process::ExitCode;

use bmahs_gateway::text;

use super::{CommandEnv, Exit, output};
use crate::front::socket::RunningGateway;

pub async fn run(env: &CommandEnv) -> Exit {
    if env.demo {
        return Err("a demo has its own console: run `bmahs-mcp demo`, which prints the link".into());
    }
    let state_dir = env.config.state()?;
    let Some(gateway) = RunningGateway::find(&state_dir).await? else {
        let message = format!(
            "no gateway is running with the state folder {}. Start one with `bmahs-mcp http`, or keep one running \
             with `bmahs-mcp service install`.",
            state_dir.display()
        );
        return Err(message.into());
    };
    output::line(text::plain(&gateway.sign_in_link().await?));
    output::note("Open this link in a browser. It works once, within an hour.");
    Ok(ExitCode::SUCCESS)
}
