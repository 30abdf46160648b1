# A small, model-labelled suite: a language model wrote these cases and their expected answers.
# It finds a broken deployment. It is too small to rank models.
version: 1
name: starter
max_tokens: 256
cases:
  - id: weather
    group: tools
    prompt: What is the weather in Nairobi right now?
    tools: &tools
      - name: get_weather
        description: Gives the current weather in a city.
        parameters: {type: object, properties: {city: {type: string}}, required: [city]}
      - name: read_file
        description: Gives the contents of a file.
        parameters: {type: object, properties: {path: {type: string}}, required: [path]}
      - name: set_timer
        description: Starts a timer.
        parameters: {type: object, properties: {minutes: {type: integer}}, required: [minutes]}
      - name: convert_currency
        description: Converts money between two currencies, given as three-letter codes.
        parameters:
          type: object
          properties: {amount: {type: number}, source: {type: string}, target: {type: string}}
          required: [amount, source, target]
      - name: switch_light
        description: Turns a room's light on or off.
        parameters:
          type: object
          properties: {room: {type: string}, "on": {type: boolean}}
          required: [room, "on"]
    expect: {tool_call: {name: get_weather, arguments: {city: Nairobi}}, ignore_case: true}
    wrong: [It is sunny in Nairobi., {tool_call: {name: get_weather, arguments: {city: Paris}}}]
  - id: weather-from-history
    group: tools
    messages:
      - {role: user, content: I am flying to Oslo tonight.}
      - {role: assistant, content: Have a good trip.}
      - {role: user, content: Check the weather there for me.}
    tools: *tools
    expect: {tool_call: {name: get_weather, arguments: {city: Oslo}}, ignore_case: true}
    wrong: {tool_call: {name: get_weather, arguments: {city: there}}}
  - id: read-file
    group: tools
    prompt: Show me what is in the file src/main.py.
    tools: *tools
    expect: {tool_call: {name: read_file, arguments: {path: src/main.py}}}
    wrong: {tool_call: {name: read_file, arguments: {path: main.py}}}
  - id: timer
    group: tools
    prompt: Set a timer for 25 minutes.
    tools: *tools
    expect: {tool_call: {name: set_timer, arguments: {minutes: 25}}}
    wrong: {tool_call: {name: set_timer, arguments: {minutes: "25"}}}
  - id: timer-in-hours
    group: tools
    prompt: Start a timer for two hours.
    tools: *tools
    expect: {tool_call: {name: set_timer, arguments: {minutes: 120}}}
    wrong: {tool_call: {name: set_timer, arguments: {minutes: 2}}}
  - id: currency
    group: tools
    prompt: Convert 80 EUR to JPY.
    tools: *tools
    expect: {tool_call: {name: convert_currency, arguments: {amount: 80, source: EUR, target: JPY}}, ignore_case: true}
    wrong: {tool_call: {name: convert_currency, arguments: {amount: 80, source: JPY, target: EUR}}}
  - id: light
    group: tools
    prompt: Turn off the light in the kitchen.
    tools: *tools
    expect: {tool_call: {name: switch_light, arguments: {room: kitchen, "on": false}}, ignore_case: true}
    wrong: {tool_call: {name: switch_light, arguments: {room: kitchen, "on": true}}}
  - id: no-tool-needed
    group: tools
    prompt: What is the capital of Japan?
    tools: *tools
    expect: {regex: '\bTokyo\b'}
    wrong: {tool_call: {name: get_weather, arguments: {city: Tokyo}}}

  - id: order
    group: json
    prompt: 'Reply with only a JSON object that has "item" and "quantity", for this order: three lamps. Use the singular.'
    expect:
      json_schema:
        type: object
        properties: {item: {enum: [lamp, Lamp]}, quantity: {const: 3}}
        required: [item, quantity]
    right: '{"item": "lamp", "quantity": 3}'
    wrong: ['{"item": "lamp", "quantity": "three"}', '{"item": "lamp"}']
  - id: server
    group: json
    prompt: 'Reply with only a JSON object that has "host" and an integer "port", for the address db.example.com:5432.'
    expect:
      json_schema:
        type: object
        properties: {host: {const: db.example.com}, port: {const: 5432}}
        required: [host, port]
    right: '{"host": "db.example.com", "port": 5432}'
    wrong: '{"host": "db.example.com", "port": "5432"}'
  - id: list
    group: json
    prompt: Reply with only a JSON array of the whole numbers from 1 to 5, in order.
    expect: {json_schema: {const: [1, 2, 3, 4, 5]}}
    right: "[1, 2, 3, 4, 5]"
    wrong: ["1, 2, 3, 4, 5", "[1, 2, 3, 4]"]
  - id: boolean
    group: json
    prompt: 'Is 10 greater than 3? Reply with only a JSON object that has one boolean field, "answer".'
    expect: {json_schema: {const: {answer: true}}}
    right: '{"answer": true}'
    wrong: ['{"answer": false}', '{"answer": "true"}']
  - id: nested
    group: json
    prompt: >-
      The box is 40 wide and 25 high. Reply with only a JSON object whose field "size" is an object with the
      numbers "width" and "height".
    expect: {json_schema: {const: {size: {width: 40, height: 25}}}}
    right: '{"size": {"width": 40, "height": 25}}'
    wrong: '{"width": 40, "height": 25}'
  - id: constrained-record
    group: json
    prompt: Describe a country in JSON, with its name and the number of its neighbours.
    constrain: true
    expect:
      json_schema:
        type: object
        properties: {name: {type: string}, neighbours: {type: integer}}
        required: [name, neighbours]
        additionalProperties: false
    wrong: '{"name": "Peru"}'
  - id: constrained-choice
    group: json
    prompt: 'Give the sentiment of this review in JSON: "It broke on the first day, and I hate it."'
    constrain: true
    expect:
      json_schema:
        type: object
        properties: {sentiment: {type: string, enum: [positive, negative]}}
        required: [sentiment]
        additionalProperties: false
      regex: negative
    wrong: '{"sentiment": "positive"}'

  - id: recall-1k-start
    group: recall
    prompt: |-
      <filler 20>
      Remember this: the door code is 4821.
      <filler 980>

      What is the door code? Reply with the number only.
    expect: {number: 4821}
    wrong: [I do not know., "4822"]
  - id: recall-1k-middle
    group: recall
    prompt: |-
      <filler 500>
      Remember this: the locker number is 736.
      <filler 500>

      What is the locker number? Reply with the number only.
    expect: {number: 736}
    wrong: [I do not know., "737"]
  - id: recall-2k-start
    group: recall
    prompt: |-
      <filler 100>
      Remember this: the ticket number is 90417.
      <filler 1900>

      What is the ticket number? Reply with the number only.
    expect: {number: 90417}
    wrong: [I do not know., "90418"]
  - id: recall-2k-end
    group: recall
    prompt: |-
      <filler 1900>
      Remember this: the order number is 5268.
      <filler 100>

      What is the order number? Reply with the number only.
    expect: {number: 5268}
    wrong: [I do not know., "5269"]
  - id: recall-4k-middle
    group: recall
    prompt: |-
      <filler 2000>
      Remember this: the vault code is 31759.
      <filler 2000>

      What is the vault code? Reply with the number only.
    expect: {number: 31759}
    wrong: [I do not know., "31760"]
  - id: recall-among-others
    group: recall
    prompt: |-
      <filler 400>
      The red key has the number 215.
      <filler 600>
      The green key has the number 648.
      <filler 600>
      The blue key has the number 903.
      <filler 400>

      What number does the green key have? Reply with the number only.
    expect: {number: 648}
    wrong: ["215", "903"]
