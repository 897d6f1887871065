// Dims the demo light with the TypeScript SDK, and prints what it saw: node http_client.mjs URL TOKEN
import { createRequire } from "node:module";

const require = createRequire(`${process.env.INTEROP_TOOLS}/`);
const { Client } = require("@modelcontextprotocol/sdk/client/index.js");
const { StreamableHTTPClientTransport } = require("@modelcontextprotocol/sdk/client/streamableHttp.js");

const [url, token] = process.argv.slice(2);
const requestInit = { headers: { Authorization: `Bearer ${token}` } };
const transport = new StreamableHTTPClientTransport(new URL(url), { requestInit });
const client = new Client({ name: "interop", version: "1" });
await client.connect(transport);
const { tools } = await client.listTools();
const { content } = await client.callTool({ name: "demo-light__brightness", arguments: { level: 42 } });
await transport.terminateSession();
await client.close();
console.log(JSON.stringify({ tools: tools.map((tool) => tool.name), result: JSON.parse(content[0].text) }));
