import { z } from 'zod';
import { requireRecord } from '../control/records.js';
import { collectionPath, recordSchema } from '../resources/kind.js';
import { taskKind } from '../resources/task.js';
import type { Operation } from './operation.js';
import { logsQuery, preconditionOf } from './request-input.js';
import { openResults, openTaskLogs } from './task-output.js';

const logsQuerySchema = logsQuery('Wait while it is queued, and keep sending until it has finished.');

export function taskRoutes(): Operation[] {
  const path = `${collectionPath(taskKind, '{project}')}/{name}`;
  const tag = taskKind.name;
  const nothing = z.strictObject({});
  return [
    {
      id: 'cancelTask',
      tag,
      method: 'post',
      path: `${path}/cancel`,
      summary: 'Cancel a task, and keep what it has in its results folder',
      access: taskKind.access.write,
      body: nothing,
      headers: ['If-Match'],
      answers: {
        200: { description: 'The record. One that had finished is unchanged', schema: recordSchema(taskKind) },
      },
      handle: async (call) => {
        await call.body(nothing);
        return call.write({
          op: 'cancel-task',
          project: call.project,
          name: call.name,
          ...preconditionOf(call.incoming),
        });
      },
    },
    {
      id: 'getTaskLogs',
      tag,
      method: 'get',
      path: `${path}/logs`,
      summary: "Read or follow a task's console, also after its guest is gone",
      access: taskKind.access.read,
      query: logsQuerySchema,
      answers: {
        200: { description: 'The last 1Mi of its latest attempt, as the guest wrote it', stream: 'text/plain' },
      },
      handle: (call) => {
        const { follow, tail } = call.query(logsQuerySchema);
        const task = requireRecord(call.services.view, 'tasks', call).row;
        return {
          contentType: 'text/plain; charset=utf-8',
          open: (signal) => openTaskLogs(call.services, task, { follow: follow === 'true', tail }, signal),
        };
      },
    },
    {
      id: 'getTaskResults',
      tag,
      method: 'get',
      path: `${path}/results`,
      summary: "Download a task's results folder",
      access: taskKind.access.read,
      answers: {
        200: {
          description:
            'A tar as the guest made it. The header Weft-Results is "partial" if files are missing, or else "whole"',
          stream: 'application/x-tar',
        },
      },
      handle: (call) => {
        const task = requireRecord(call.services.view, 'tasks', call).row;
        return {
          contentType: 'application/x-tar',
          open: async (signal) => {
            const { tar, partial } = await openResults(call.services, task, signal);
            call.outgoing.setHeader('content-disposition', `attachment; filename="${task.name}-results.tar"`);
            call.outgoing.setHeader('weft-results', partial ? 'partial' : 'whole');
            return tar;
          },
        };
      },
    },
  ];
}
