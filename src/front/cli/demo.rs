//! `demo`: a virtual house with the console, and what to do with it.

use super::{CommandEnv, Exit, http::Http, output};
use crate::front::http::Ready;

pub async fn run(http: Http, env: CommandEnv) -> Exit {
    http.serve(env, welcome).await
}

fn welcome(Ready { mcp, console, needs_token }: Ready) {
    let if_needed = |text| if needs_token { text } else { "" };
    let flag = if_needed(r#" --header "Authorization: Bearer TOKEN""#);
    let field = if_needed(r#", "headers": { "Authorization": "Bearer TOKEN" }"#);
    let token = if_needed("\n   TOKEN is one of yours: `bmahs-mcp token add NAME` makes another.\n");
    output::line(format_args!(
        r#"A virtual house is running. No real device, network or radio is touched.

1. Open the console. The link works once:

   {console}

2. Connect a model. In Claude Code:

   claude mcp add --transport http bmahs-demo {mcp}{flag}

   or in another client's settings:

   {{ "mcpServers": {{ "bmahs-demo": {{ "type": "http", "url": "{mcp}"{field} }} }} }}
{token}
3. Ask it to dim the living room light, or how cold the bedroom got last night.

Ctrl-C stops the demo."#
    ));
}
